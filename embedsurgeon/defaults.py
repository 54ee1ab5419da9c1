"""Names and defaults that the command line shows without importing torch."""

RECIPE = "balanced"
ATTRIBUTE = "gender"
TOKENS = 32_768
MAX_PERPLEXITY_INCREASE = 2.0  # per cent
SUITES = ("probes", "bios", "stereoset", "crows", "winobias", "perplexity")
CONSENTS = ("public-repo", "other-model", "unchecked", "more-bias", "no-gain", "extra-files", "ungated")
