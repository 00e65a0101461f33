"""Completion scripts, written from the app's own options. They start no Python, so they answer at once."""

from dataclasses import dataclass
from inspect import signature
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Context

from tsvr_cli.cli.options import SUGGESTIONS

SHELLS = ("bash", "zsh", "fish")


@dataclass(frozen=True)
class _Flag:
    names: list[str]
    help: str
    takes_value: bool
    takes_path: bool
    choices: str


Commands = dict[str, tuple[str, list[_Flag]]]


def completion(
    context: Context,
    shell: Annotated[Literal["bash", "zsh", "fish"], Argument(metavar="SHELL", help="bash, zsh or fish.")],
) -> None:
    """Print the completion script for a shell.

    \b
    Example:
      tsvr completion fish > ~/.config/fish/completions/tsvr.fish
    """
    group: Any = context.find_root().command
    commands = {
        name: (command.help.partition("\n")[0], _list_flags(command, context))
        for name, command in group.commands.items()
    }
    print(*{"bash": _bash, "zsh": _zsh, "fish": _fish}[shell](commands), sep="\n")


def _list_flags(command: Any, context: Context) -> list[_Flag]:
    # Not get_type_hints: functools.wraps does not copy annotations that were assigned, as `with_groups` does.
    annotations = {name: parameter.annotation for name, parameter in signature(command.callback).parameters.items()}
    options = [option for option in command.get_params(context) if option.opts[0].startswith("-")]
    return [_flag(option, annotations.get(option.name)) for option in options]


def _find_literal_values(annotation: Any) -> tuple[str, ...]:
    """Return the values of a Literal, which may be inside Annotated or a union."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for argument in get_args(annotation) for value in _find_literal_values(argument))


def _flag(option: Any, annotation: Any) -> _Flag:
    suggested = [word for name in option.opts for word in SUGGESTIONS.get(name, ())]
    choices = _find_literal_values(annotation) or suggested
    text = option.help.replace("'", "").split(". ")[0].rstrip(".")
    return _Flag(
        sorted(option.opts + option.secondary_opts),
        text,
        not option.is_flag,
        option.metavar in ("FILE", "DIR"),
        " ".join(choices),
    )


def _bash(commands: Commands) -> list[str]:
    lines = [
        "# Written by: tsvr completion bash",
        "_tsvr() {",
        "    local word=${COMP_WORDS[COMP_CWORD]} words=",
    ]
    lines += ['    case "$COMP_CWORD:${COMP_WORDS[1]}:${COMP_WORDS[COMP_CWORD - 1]}:$word" in']
    lines += [
        f"        1:*) words='{' '.join(commands)} --help --version' ;;",
        f"        2:completion:*) words='{' '.join(SHELLS)}' ;;",
    ]
    for command, (_, flags) in commands.items():
        for flag in (flag for flag in flags if flag.choices):
            lines.append(
                f"        {'|'.join(f'*:{command}:{name}:*' for name in flag.names)}) words='{flag.choices}' ;;"
            )
    for name, (_, flags) in commands.items():
        lines.append(f"        *:{name}:*:-*) words='{' '.join(n for flag in flags for n in flag.names)}' ;;")
    return [
        *lines,
        "    esac",
        '    COMPREPLY=($(compgen -W "$words" -- "$word"))',
        "}",
        "complete -o default -F _tsvr tsvr",
    ]


def _zsh(commands: Commands) -> list[str]:
    lines = [
        "#compdef tsvr",
        "# Written by: tsvr completion zsh",
        "if (( CURRENT == 2 )); then",
        "    local -a names=(",
    ]
    lines += [f"        '{name}:{summary}'" for name, (summary, _) in commands.items()]
    lines += [
        "    )",
        "    _describe command names",
        "    return",
        "fi",
        "shift words",
        "(( CURRENT-- ))",
        "case $words[1] in",
    ]
    for name, (_, flags) in commands.items():
        lines.append(f"    {name}) _arguments \\")
        for flag in flags:
            value = ":value:" + (f"({flag.choices})" if flag.choices else "_files" if flag.takes_path else " ")
            value = value if flag.takes_value else ""
            lines += [f"        '*{n}[{flag.help.replace(':', ',')}]{value}' \\" for n in flag.names]
        lines.append(
            f"        '1:shell:({' '.join(SHELLS)})' ;;" if name == "completion" else "        '*:file:_files' ;;"
        )
    return [*lines, "esac"]


def _fish(commands: Commands) -> list[str]:
    lines = ["# Written by: tsvr completion fish"]
    for name, (summary, flags) in commands.items():
        lines.append(f"complete -c tsvr -f -n __fish_use_subcommand -a {name} -d '{summary}'")
        for flag in flags:
            names = " ".join(f"-l {n[2:]}" if n.startswith("--") else f"-s {n[1:]}" for n in flag.names)
            value = " -r" if flag.takes_path else f" -x -a '{flag.choices}'" if flag.choices else " -x"
            value = value if flag.takes_value else ""
            lines.append(f"complete -c tsvr -n '__fish_seen_subcommand_from {name}' {names}{value} -d '{flag.help}'")
    return [
        *lines,
        f"complete -c tsvr -f -n '__fish_seen_subcommand_from completion' -a '{' '.join(SHELLS)}'",
    ]
