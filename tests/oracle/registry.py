"""The public outputs, the refusals that are expected of them, and the evaluation of a study."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

#: Public names that report no estimate of a population quantity, with the reason.
NO_ESTIMATE = {
    "ps.BART": "It configures a model.",
    "ps.GLM": "It configures a model.",
    "ps.Stratum": "It configures a model.",
    "ps.Forest": "It is a nuisance learner of the comparators.",
    "ps.Model": "It returns a Fit, whose methods are registered.",
    "ps.Fit": "Its methods are registered.",
    "ps.load": "It returns a stored Fit.",
    "ps.Policy": "Fit.learn_policy, which returns it, is registered.",
    "ps.load_policy": "It returns a stored Policy.",
    "ps.Estimate": "It is a container of results.",
    "ps.Table": "It is a container of results.",
    "ps.Bounds": "It is a container of results.",
    "ps.late_draws": "It is a weighted mean of the caller's arrays.",
    "ps.balance": "It describes the realised assignment in the sample.",
    "ps.sample_size": "It plans a study, and reads no data.",
    "ps.power": "It plans a study, and reads no data.",
    "ps.detectable_effect": "It plans a study, and reads no data.",
    "ps.datasets": "It holds example data.",
    "ps.simulation": "It simulates data and runs registered estimators.",
    "Fit.idata": "It copies the draws of registered outputs.",
    "Fit.alerts": "They are messages.",
    "Fit.importance": "It describes the fitted functions, with no population value or interval.",
    "Fit.overlap": "It counts the sample's rows by their fitted propensity.",
    "Fit.balance": "It describes the realised assignment in the sample.",
    "Fit.check_fit": "It compares the sample with the model's replicates.",
    "Fit.posterior_predictive": "It returns replicated data.",
    "Fit.compute_posterior_predictive": "It returns replicated data.",
    "Fit.compute_log_prior": "It returns densities of the draws.",
    "Fit.compute_log_likelihood": "It returns densities of the draws.",
    "Fit.report": "It formats registered outputs.",
    "Fit.save": "It writes a file.",
}


class Refusal(NamedTuple):
    """A ValueError that matches `pattern`, in the studies for which `condition` is true.

    Attributes:
        is_required: Whether a result is a failure. If not, a result is tested as usual.
    """

    condition: Callable
    pattern: str
    is_required: bool = True


class Output(NamedTuple):
    """One kind of output.

    Attributes:
        public_name: Such as "Fit.effect" or "ps.wald".
        read_records: From a study, an iterable of `Record`s.
        condition: From a study, whether to run it: the estimator's own assumptions hold.
    """

    kind: str
    public_name: str
    read_records: Callable
    condition: Callable
    refusals: tuple[Refusal, ...]


def define_output(kind, public_name, condition=lambda study: True, refusals=()):
    """Decorate a function that reads the `Record`s of one kind of output."""
    return lambda function: Output(kind, public_name, function, condition, tuple(refusals))


def collect_outputs(*modules):
    outputs = (value for module in modules for value in vars(module).values())
    return [output for output in outputs if isinstance(output, Output)]


@dataclass
class Evaluation:
    """The results of one study. Each dict is keyed by the kind of output.

    Attributes:
        refusals: The messages of expected refusals.
        exceptions: Unexpected exceptions, and required refusals that did not occur.
    """

    records: dict = field(default_factory=dict)
    refusals: dict = field(default_factory=dict)
    exceptions: dict = field(default_factory=dict)


def describe_exception(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {error}"


def evaluate_outputs(study, outputs):
    """Run each output that applies. An exception in one does not prevent the others."""
    evaluation = Evaluation()
    try:
        study.call_fit("summary")
    except Exception as error:
        evaluation.exceptions["fit"] = describe_exception(error)
        return evaluation
    for output in outputs:
        if not output.condition(study):
            continue
        refusals = [refusal for refusal in output.refusals if refusal.condition(study)]
        try:
            records = list(output.read_records(study))
        except Exception as error:
            is_expected = isinstance(error, ValueError) and any(
                re.search(refusal.pattern, str(error)) for refusal in refusals
            )
            messages = evaluation.refusals if is_expected else evaluation.exceptions
            messages[output.kind] = describe_exception(error)
            continue
        if required := [refusal.pattern for refusal in refusals if refusal.is_required]:
            evaluation.exceptions[output.kind] = f"Expected a ValueError that matches {required}."
        else:
            evaluation.records[output.kind] = records
    return evaluation
