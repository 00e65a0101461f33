# Written by: tsvr completion bash
_tsvr() {
    local word=${COMP_WORDS[COMP_CWORD]} words=
    case "$COMP_CWORD:${COMP_WORDS[1]}:${COMP_WORDS[COMP_CWORD - 1]}:$word" in
        1:*) words='fit predict score cv compare rank inspect explain export generate completion --help --version' ;;
        2:completion:*) words='bash zsh fish' ;;
        *:fit:--algo:*|*:fit:-a:*) words='tsvr lstsvr tbsvr tpisvr svr ltsvr hubertsvr nutsvr tsvqr nusvr' ;;
        *:fit:--format:*|*:fit:-f:*) words='table json csv markdown latex' ;;
        *:fit:--figure:*) words='auto curves surface' ;;
        *:fit:--kernel:*|*:fit:-k:*) words='linear rbf laplace poly learned' ;;
        *:fit:--kernel-form:*) words='features columns' ;;
        *:fit:--solver:*) words='auto quadprog' ;;
        *:fit:--transform:*) words='auto log none' ;;
        *:fit:--clip:*) words='auto none' ;;
        *:fit:--search:*) words='auto grid' ;;
        *:fit:--metric:*) words='rmse mae' ;;
        *:fit:--folds:*) words='5 10 loo' ;;
        *:fit:--date-order:*) words='dmy mdy' ;;
        *:fit:--strays:*) words='stop gap' ;;
        *:predict:--format:*|*:predict:-f:*) words='csv jsonl' ;;
        *:predict:--date-order:*) words='dmy mdy' ;;
        *:predict:--strays:*) words='stop gap' ;;
        *:score:--format:*|*:score:-f:*) words='table json csv markdown latex' ;;
        *:score:--date-order:*) words='dmy mdy' ;;
        *:score:--strays:*) words='stop gap' ;;
        *:cv:--algo:*|*:cv:-a:*) words='tsvr lstsvr tbsvr tpisvr svr ltsvr hubertsvr nutsvr tsvqr nusvr' ;;
        *:cv:--kernel:*|*:cv:-k:*) words='linear rbf laplace poly learned' ;;
        *:cv:--kernel-form:*) words='features columns' ;;
        *:cv:--solver:*) words='auto quadprog' ;;
        *:cv:--transform:*) words='auto log none' ;;
        *:cv:--clip:*) words='auto none' ;;
        *:cv:--search:*) words='auto grid' ;;
        *:cv:--metric:*) words='rmse mae' ;;
        *:cv:--folds:*) words='5 10 loo' ;;
        *:cv:--protocol:*) words='nested paper' ;;
        *:cv:--format:*|*:cv:-f:*) words='table json csv markdown latex' ;;
        *:cv:--figure:*) words='auto curves surface' ;;
        *:cv:--date-order:*) words='dmy mdy' ;;
        *:cv:--strays:*) words='stop gap' ;;
        *:compare:--algo:*|*:compare:-a:*) words='tsvr lstsvr tbsvr tpisvr svr ltsvr hubertsvr nutsvr tsvqr nusvr' ;;
        *:compare:--kernel:*|*:compare:-k:*) words='linear rbf laplace poly learned' ;;
        *:compare:--kernel-form:*) words='features columns' ;;
        *:compare:--solver:*) words='auto quadprog' ;;
        *:compare:--transform:*) words='auto log none' ;;
        *:compare:--clip:*) words='auto none' ;;
        *:compare:--search:*) words='auto grid' ;;
        *:compare:--metric:*) words='rmse mae' ;;
        *:compare:--folds:*) words='5 10 loo' ;;
        *:compare:--protocol:*) words='nested paper' ;;
        *:compare:--format:*|*:compare:-f:*) words='table json csv markdown latex' ;;
        *:compare:--figure:*) words='auto curves surface' ;;
        *:compare:--date-order:*) words='dmy mdy' ;;
        *:compare:--strays:*) words='stop gap' ;;
        *:rank:--format:*|*:rank:-f:*) words='table json csv markdown latex' ;;
        *:rank:--date-order:*) words='dmy mdy' ;;
        *:rank:--strays:*) words='stop gap' ;;
        *:inspect:--format:*|*:inspect:-f:*) words='table json csv markdown latex' ;;
        *:explain:--format:*|*:explain:-f:*) words='csv jsonl' ;;
        *:explain:--date-order:*) words='dmy mdy' ;;
        *:explain:--strays:*) words='stop gap' ;;
        *:generate:--spread:*) words='even rising middle' ;;
        *:fit:*:-*) words='--algo -a --output -o --format -f --plot --figure --param -p --kernel -k --kernel-form --landmarks --solver --no-scale --transform --clip --interval --search --metric --target -t --drop --features --categorical --weights --group --order --gap --lags --horizon --season --keep-extremes --folds --repeats --seed --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:predict:*:-*) words='--output -o --format -f --bounds --keep --horizon --target -t --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:score:*:-*) words='--format -f --plot --weights --target -t --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:cv:*:-*) words='--algo -a --param -p --kernel -k --kernel-form --landmarks --solver --no-scale --transform --clip --interval --search --metric --target -t --drop --features --categorical --weights --group --order --gap --lags --horizon --season --keep-extremes --folds --repeats --seed --protocol --test --holdout --contaminate --contaminate-with --against --format -f --plot --figure --predictions --cache --scheduler --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:compare:*:-*) words='--algo -a --output -o --param -p --kernel -k --kernel-form --landmarks --solver --no-scale --transform --clip --interval --search --metric --target -t --drop --features --categorical --weights --group --order --gap --lags --horizon --season --keep-extremes --folds --repeats --seed --protocol --test --holdout --contaminate --contaminate-with --against --format -f --plot --figure --predictions --cache --scheduler --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:rank:*:-*) words='--metric --higher-is-better --against --format -f --plot --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --help -h' ;;
        *:inspect:*:-*) words='--format -f --plot --target -t --help -h' ;;
        *:explain:*:-*) words='--output -o --format -f --keep --target -t --background --plot --row --seed --delimiter --decimal --header --no-header --header-row --encoding --na --sheet --date-order --strays --jobs -j --memory --quiet -q --help -h' ;;
        *:export:*:-*) words='--output -o --target -t --help -h' ;;
        *:generate:*:-*) words='--rows --noise --spread --seed --output -o --help -h' ;;
        *:completion:*:-*) words='--help -h' ;;
    esac
    COMPREPLY=($(compgen -W "$words" -- "$word"))
}
complete -o default -F _tsvr tsvr
