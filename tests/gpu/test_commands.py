"""The commands that run kernels."""

import pytest

import cutgen
from cutgen.jit.toolchain import find_cuda_program


def test_build_verifies_and_times(cli, device, torch):
    status, built = cli("build", "--tile", "128x256x64", "--json")
    assert status == 0, built
    assert built["verified"]
    timed = built["profile"]
    assert (timed["card"], timed["bound"], timed["baseline"][:6]) == (device.name, "compute", "cuBLAS")
    assert timed["ratio"] == timed["baseline_seconds"] / timed["seconds"]
    assert timed["idle_sms_in_last_wave"] == -512 % device.sm_count

    status, text = cli("verify", built["dir"], "--shape", "300x300x300", "--raster", "n")
    assert status == 0
    assert "cosine similarity" in text


def test_profile_says_when_memory_is_the_bound(built, cli):
    folder = built("cute_decode").save("decode")
    status, result = cli("profile", folder, "--no-baseline", "--json")
    assert status == 0, result
    assert (result["profile"]["bound"], result["profile"]["ratio"]) == ("memory", None)


@pytest.mark.unsanitized  # two tools cannot hold the GPU's debugging interface at once
@pytest.mark.skipif(not find_cuda_program("ncu"), reason="needs Nsight Compute")
def test_counters(built, cli):
    status, result = cli("profile", built("cute_default").save("large"), "--no-baseline", "--ncu", "--json")
    if "ERR_NVGPUCTRPERM" in result.get("error", ""):
        pytest.skip("the counters are locked")
    assert status == 0, result
    assert 0 < result["ncu"]["compute_percent"] <= 100


def test_python_build_verifies_once(monkeypatch):
    options = {"mainloop": "cute", "tile": "128x256x64", "cluster": "2x1", "shape": "99x99x99"}
    first = cutgen.build(**options)
    monkeypatch.setattr(cutgen.Kernel, "verify", lambda _: pytest.fail("verified again"))
    assert cutgen.build(**options).artifact.key == first.artifact.key
