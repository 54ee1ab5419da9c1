"""A GPU against the CPU."""

import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon.defaults import SUITES
from embedsurgeon.editing import recipe_files

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", recipe_files.built_in())
def test_each_recipe_agrees(tmp_path, llama, bert, corpus, name):
    source = bert if name.startswith("attention") else llama
    options = {"corpus": corpus, "tokens": 2000, "max_perplexity_increase": 20}
    cpu, gpu = (
        embedsurgeon.apply(source, name, tmp_path / device, device=device, **options) for device in ("cpu", "cuda")
    )
    if name != "balanced":  # a hundred steps of Adam magnify rounding, so that one is compared by its effect
        torch.testing.assert_close(tiny.tensors(gpu.folder), tiny.tensors(cpu.folder), atol=2e-3, rtol=0)
    for metric in ("pronoun_gap", "causal_gap"):
        assert gpu.check.value(metric) == pytest.approx(cpu.check.value(metric), abs=0.03)


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_agrees(llama, data, suite):
    places = {"probes": None, "bios": "bias_in_bios", "crows": "crows_pairs", "perplexity": "wikitext2/valid.txt"}
    place = places.get(suite, suite)
    cpu, gpu = (
        embedsurgeon.evaluate(llama, suite=suite, data=place and data / place, limit=20, device=d)
        for d in ("cpu", "cuda")
    )
    assert [r["value"] for r in gpu.results] == pytest.approx([r["value"] for r in cpu.results], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "bert"])
def test_balanced_runs_in_the_models_own_dtype(tmp_path, corpus, family, dtype):
    source = tiny.save(tmp_path / "source", family, dtype=dtype)
    result = embedsurgeon.apply(source, "balanced", tmp_path / "out", corpus=corpus, max_perplexity_increase=20)
    on_gpu, on_cpu = (embedsurgeon.evaluate(result.folder, device=device) for device in ("cuda", "cpu"))
    assert result.manifest["device"] == "cuda"
    assert on_gpu.value("pronoun_gap") == pytest.approx(on_cpu.value("pronoun_gap"), abs=0.02)
    assert result.check.value("causal_gap", "after") < result.check.value("causal_gap", "before")
