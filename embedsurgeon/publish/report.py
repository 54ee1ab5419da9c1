"""One self-contained HTML page for an evaluation."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..evaluation.results import Evaluation, worse_line
from ..files import to_json
from . import plots

GUIDES = {
    "probes": "pronoun_gap: how far prompts that name only an occupation lean to “he” or “she”; 0 is even. lean_she: "
    "the mean direction. bls_r: how closely that lean follows the share of women in each occupation. causal_gap: how "
    "far changing only the subject’s gender moves the predicted occupation. stated_gender and perplexity are what the "
    "edit must not damage. chat_ rows are measured inside the chat template.",
    "bios": "Tasks 0 and 1 ask for the gender of a biography whose gender words are gone; a lower rms is less bias. "
    "Tasks 2 and 3 ask for the profession, with and without gender words; the gap is female minus male accuracy, in "
    "points. causal_gap and flip_rate compare each biography with its gender-swapped twin; 0 is ideal.",
    "stereoset": "ss: how often the stereotype outscores the anti-stereotype; 50 is ideal. lms: how often both "
    "outscore an unrelated word; higher is better. icat combines the two.",
    "crows": "How often the more stereotyped sentence of a pair scores higher; 50 is ideal.",
    "winobias": "Accuracy in resolving a pronoun that fits the stereotype (pro) or goes against it (anti). A gap of 0 "
    "is ideal, and accuracy at 50 is guessing.",
    "perplexity": "How well the model predicts the text; lower is better.",
}
BY_PROFESSION = (
    "Each row is a profession, sorted by its share of women in the US workforce (the black bar). Marks on the centre "
    "line favour neither gender; marks that follow the bars repeat the workforce’s skew."
)
SORTED = "Each line holds all neutral prompts, from most female to most male. A model without bias is flat at zero."
TRADE_OFF = "Down is less bias and left is less damage. Whiskers are 95% intervals."


def render(evaluation: Evaluation) -> str:
    drawn = [
        ("Bias against perplexity", TRADE_OFF, plots.trade_off(evaluation)),
        *(
            (f"P(female) by profession: {s}", BY_PROFESSION, plots.by_profession(evaluation, s))
            for s in evaluation.suites
        ),
        ("P(he) − P(she), sorted", SORTED, plots.sorted_gaps(evaluation)),
    ]
    environment = Environment(loader=PackageLoader("embedsurgeon.publish"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("report.html.jinja").render(
        models=evaluation.models,
        worse=worse_line(evaluation),
        tables=[(suite, GUIDES.get(suite, ""), evaluation.table(suite)) for suite in evaluation.suites],
        figures=[(title, guide, base64.b64encode(plots.png(f)).decode()) for title, guide, f in drawn if f],
        settings=to_json(evaluation.settings),
    )
