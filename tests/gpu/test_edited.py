"""An edited kernel is judged against its Spec, by cutgen and by its project's own main."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cutgen.jit.toolchain import find_toolchain
from tests.editing import MAINLOOP, build_project, edit, follow_guide
from tests.exports import UNUSUAL, sh

pytestmark = pytest.mark.unsanitized


def test_the_guides_edits_pass_and_another_result_fails(cli):
    assert len(list(follow_guide(cli, "cutgen gen"))) == 2
    status, built = cli("build", "mlp_up", "--no-baseline", "--json")
    assert status == 0, built
    assert (built["verified"], built["edited"]) == (True, ["kernel.cu", MAINLOOP])
    status, exported = cli("export", "mlp_up", "--json")
    assert (status, exported["edited"], exported["verified"], exported["timed"]) == (0, True, True, True)
    assert "within their bounds" in sh(build_project("mlp_up", find_toolchain()))

    edit("mlp_up/kernel.cu", "acc + in_bias", "acc - in_bias")
    with ThreadPoolExecutor() as pool:
        main = pool.submit(build_project, "mlp_up", find_toolchain())
        status, built = cli("build", "mlp_up", "--no-baseline", "--json")
    assert (status, "elements are wrong" in built["error"]) == (1, True)
    assert "sampled elements are wrong" in sh(main.result(), status=1)
    assert "failed verification" in cli("export", "mlp_up")[1]


def test_main_checks_and_times_every_kind_of_kernel(cli):
    names = ("norm", "blocks", "experts", "packed", "paged", "qkv", "router")
    assert [cli("gen", "--standalone", *UNUSUAL[name].split(), "-o", name)[0] for name in names] == [0] * len(names)
    with ThreadPoolExecutor() as pool:
        mains = list(pool.map(build_project, names, [find_toolchain()] * len(names)))
    for main in mains:
        assert " us at " in sh(main)
