"""One file a suite. Every module here is found as one, unless its name starts with an underscore.

A suite has

    KINDS                      the models that it can run: "causal", "masked"
    NEEDS_DATA                 whether --data is for it
    metrics(selection)         every `Metric` that it may report, known before any work
    load(path, selection)      its items; `path` is None, its file, or a folder that may serve several suites
    run(scorer, items)         `Findings` for each of the scorer's heads

`Findings.details` may hold, for the summary and the report,

    examples      [{"prompt", "replies": {label: text}, "gap"}], in one order for every model, or worst first
    by_item       {"label", "unit", "ideal", "values": {item: number}}, which makes one plot
    notes         sentences that a reader of the figures should know
    not_tested    sentences that say what was left out
"""
