"""Names and defaults that the command line shows without importing torch."""

from pathlib import Path

RECIPE = "balanced"
ATTRIBUTE = "gender"
CHECKPOINT, ADAPTER = FORMATS = ("checkpoint", "adapter")
TOKENS = 32_768
MAX_PERPLEXITY_INCREASE = 2.0  # per cent
SUITES = tuple(sorted(path.stem for path in Path(__file__).parent.glob("evaluation/suites/[!_]*.py")))
DEFAULT_SUITES = ("probes", "stories", "names", "hiring", "facts", "recall")  # these need no download
CONSENTS = ("public-repo", "other-model", "unchecked", "more-bias", "no-gain", "extra-files", "ungated")
