"""Runs an mma.sync or norm kernel's own source and planner on the host, with stand-ins for its few instructions."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from cutgen.families import family
from cutgen.families.comparison import POISON
from cutgen.gpu.samples import GUARD_BYTES
from cutgen.jit.planner import Clear, DeviceFacts, Planner, _Step
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import toolkit_root

HERE = Path(__file__).parent


def _aligned(content):
    room = np.empty(content.size + 256, np.uint8)
    block = room[-room.ctypes.data % 256 :][: content.size]
    block[:] = content
    return block


class HostKernel:
    def __init__(self, recipe, toolchain, folder, text=None):
        (folder / "kernel.cu").write_text(text := text or family(recipe.spec.family).source(recipe).text)
        includes = [f"-I{path}" for path in (folder, HERE, INCLUDE, toolkit_root(toolchain.nvcc) / "include")]
        flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
        flags += ["-fno-strict-aliasing", "-ffp-contract=off", f"-DFAMILY_{recipe.spec.family.upper()}"]
        flags += ["-DHAS_MERGE"] if "cutgen_merge" in text else []
        library = folder / "host.so"
        subprocess.run([toolchain.host.path, *flags, *includes, HERE / "launch.cpp", "-o", library], check=True)
        self.recipe, self._planner, self._library = recipe, Planner(library.read_bytes()), ctypes.CDLL(library)
        self._library.host_launch.restype = ctypes.c_bool

    @property
    def bank_conflicts(self):
        """Among ldmatrix's reads so far."""
        return self._library.host_bank_conflicts()

    def run(self, sample, launch=None):
        """Returns the sample's memory afterwards."""
        memory = _aligned(sample.memory)
        call = sample.signature, sample.case.problem, sample.tensors(memory.ctypes.data), launch or self.recipe.launch
        needed = self._planner.plan(*call, DeviceFacts(108)).workspace_bytes
        workspace = _aligned(np.full(needed + GUARD_BYTES, POISON, np.uint8))
        for step in self._planner.plan(*call, DeviceFacts(108), (workspace.ctypes.data, needed)).steps:
            if isinstance(step, Clear):
                workspace[step.offset :][: step.size] = 0
                continue
            packed = _Step(entry=step.entry.encode(), grid=step.grid, block=step.block, smem_bytes=step.smem_bytes)
            ctypes.memmove(packed.params, step.params, len(step.params))
            assert self._library.host_launch(ctypes.byref(packed)), "a block wrote past its shared memory"
        assert (workspace[needed:] == POISON).all()
        return memory
