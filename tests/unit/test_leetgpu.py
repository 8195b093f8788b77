"""Writing `solve`."""

import re

import pytest

import cutgen
from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.files import seal
from cutgen.export import leetgpu

SIGNATURE = 'extern "C" void solve(const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta)'


def test_it_is_one_file_that_needs_only_the_toolkit(tmp_path):
    path = tmp_path / "new folder" / "solve.cu"
    assert leetgpu.write(path) == path
    assert list(path.parent.iterdir()) == [path]
    assert SIGNATURE in path.read_text()
    assert set(re.findall(r"#include (\S+)", path.read_text())) == {"<cuda_fp16.h>", "<cuda_runtime.h>", "<cstdint>"}


def test_an_unedited_solve_of_any_release_is_replaced_through_a_link(tmp_path):
    (tmp_path / "real.cu").write_text(seal(f"{SIGNATURE} {{}}\n"))
    (tmp_path / "solve.cu").symlink_to("real.cu")
    leetgpu.write(tmp_path / "solve.cu")
    assert (tmp_path / "solve.cu").is_symlink()
    assert (tmp_path / "real.cu").read_text() == leetgpu.source()


@pytest.mark.parametrize(
    "content",
    [
        lambda: leetgpu.source().replace("bands eight tall", "bands").encode(),
        lambda: (leetgpu.source() + "// mine\n").encode(),
        lambda: f"{SIGNATURE} {{}}".encode(),
        lambda: cutgen.generate().encode(),
        lambda: b"\xff\xfe\0",
    ],
    ids=["edited", "added to", "the user's", "a kernel", "binary"],
)
def test_any_other_file_is_left_alone(tmp_path, content):
    path = tmp_path / "solve.cu"
    path.write_bytes(content())
    with pytest.raises(Refused, match="left alone"):
        leetgpu.write(path)
    assert path.read_bytes() == content()


def test_a_path_that_cannot_be_a_file_says_what_to_give(tmp_path):
    with pytest.raises(Refused, match=r"not a plain file.*-o"):
        leetgpu.write(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(MachineLacks, match=r"cannot write.*-o"):
        leetgpu.write(tmp_path / "file" / "solve.cu")
