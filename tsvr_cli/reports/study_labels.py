"""Model names, footnotes and descriptions of the evaluation protocol for the tables and figures of a study."""

from string import ascii_lowercase

from tsvr_cli.evaluation.results import Study
from tsvr_cli.kernels.families import get_kernel_family
from tsvr_cli.names import MEAN_BASELINE
from tsvr_cli.reports.document import FootnotedName
from tsvr_cli.reports.notes import format_bounds
from tsvr_cli.text import format_count

KERNEL_FORM_DESCRIPTIONS = {
    "features": "with RKHS norm regularization",
    "columns": "with kernel matrix columns as features",
}


def is_publication_format(output_format: str) -> bool:
    return output_format in ("latex", "markdown")


def build_display_names(study: Study, is_publication: bool) -> dict[str, str]:
    """Return the display name of each model of `study`, keyed by label, with the baselines last.

    If `is_publication` is true and the algorithms' titles are unique, the titles are used instead of the labels.
    """
    results = {result.label: result for result in sorted(study.results, key=lambda result: result.is_baseline)}
    titles = {
        label: f"{result.title} ({result.kernel_name})" if label != result.algorithm_name else result.title
        for label, result in results.items()
    }
    uses_titles = is_publication and len(set(titles.values())) == len(titles)
    display_names = {label: titles[label] if uses_titles else label for label in results}
    return display_names | {
        label: result.title if is_publication else result.title.lower()
        for label, result in results.items()
        if result.is_baseline
    }


def add_footnotes(study: Study, display_names: dict[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return `display_names` with footnote letters added, and the footnotes.

    The footnotes define the mean baseline and state how each model of `study` differs from its published algorithm.
    """
    footnotes_by_label = {
        label: dict.fromkeys(
            text for result in study.results if result.label == label for text in result.paper_deviations
        )
        for label in display_names
    }
    if MEAN_BASELINE in display_names:
        footnotes_by_label[MEAN_BASELINE] = {"baseline that predicts the mean of the training targets": None}
    letters = dict(
        zip(
            dict.fromkeys(text for footnotes in footnotes_by_label.values() for text in footnotes),
            ascii_lowercase,
            strict=False,
        )
    )
    footnoted_names = {
        label: FootnotedName.from_parts(name, ",".join(letters[text] for text in footnotes_by_label[label]))
        if footnotes_by_label[label]
        else name
        for label, name in display_names.items()
    }
    return footnoted_names, tuple(f"({letter}) {text}." for text, letter in letters.items())


def describe_protocol(study: Study) -> str:
    """Return a description of how `study` evaluates its models, such as "nested 5-fold CV, seed 0"."""
    plan = study.plan
    if plan.has_test_file:
        scheme = "separate test set"
    elif plan.holdout_fraction:
        scheme = f"{plan.holdout_fraction * 100:g}% holdout"
    else:
        scheme = "leave-one-out" if plan.folds == "loo" else f"{plan.folds}-fold"
    if not (plan.has_test_file or plan.holdout_fraction):
        scheme = f"{scheme} CV" if plan.protocol == "paper" else f"nested {scheme} CV"
    scheme += f", {plan.repeat_count} repeats" if plan.repeat_count > 1 else ""
    is_unshuffled = plan.folds == "loo" or "ordered" in plan.split_description
    clauses: list[object] = [
        scheme,
        plan.split_description != "shuffled" and plan.split_description,
        (not is_unshuffled or plan.contamination_fractions) and f"seed {plan.seed}",
    ]
    clauses.append(plan.horizon and _describe_horizon(plan.gap + 1, plan.gap + plan.horizon))
    clauses.append(
        plan.gap > 0 and not plan.horizon and f"gap of {format_count(plan.gap, 'row')} between training and test rows"
    )
    clauses.append(_describe_clipping(study))
    clauses.append(plan.protocol == "paper" and "hyperparameters selected on the test rows (optimistic)")
    if plan.contamination_fractions:
        fraction_text = (
            f"{plan.contamination_fractions[0] * 100:g}% of " if len(plan.contamination_fractions) == 1 else ""
        )
        clauses.append(f"{fraction_text}training targets contaminated with noise ({plan.contamination_noise})")
    return ", ".join(clause for clause in clauses if isinstance(clause, str) and clause)


def _describe_clipping(study: Study) -> str:
    """Describe the tightest prediction bounds over all folds and models of `study`, or return "" if none is bounded."""
    bounds = [fold.bounds for result in study.results if result.is_ranked for fold in result.folds]
    if not (text := format_bounds((max(low for low, _ in bounds), min(high for _, high in bounds))) if bounds else ""):
        return ""
    return f"all predictions clipped to {text}" + (
        "" if len(set(bounds)) == 1 else " in the folds whose training targets imply such bounds"
    )


def _describe_horizon(first_step: int, last_step: int) -> str:
    return f"{f'{first_step:,} to ' if first_step < last_step else ''}{format_count(last_step, 'step')} ahead"


def describe_experiment(study: Study, is_publication: bool) -> str:
    """Return a description of the protocol and the kernel of `study`.

    A linear kernel and the kernel form are stated only if `is_publication` is true.
    """
    kernels = list(dict.fromkeys(result.kernel_name for result in study.results if result.kernel_name))
    nonlinear_kernels = [kernel for kernel in kernels if not get_kernel_family(kernel).is_linear]
    if not is_publication:
        return (
            f"{describe_protocol(study)}, {nonlinear_kernels[0]} kernel"
            if nonlinear_kernels and len(kernels) == 1
            else describe_protocol(study)
        )
    form_text = f" {KERNEL_FORM_DESCRIPTIONS[str(study.options['form'])]}" if nonlinear_kernels else ""
    kernel_text = (
        f"{kernels[0]} kernel{form_text}"
        if len(kernels) == 1
        else f"nonlinear kernels{form_text}"
        if nonlinear_kernels
        else ""
    )
    return f"{kernel_text}; {describe_protocol(study)}" if kernel_text else describe_protocol(study)
