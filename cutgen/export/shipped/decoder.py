"""Calls a C library's whole step on torch tensors, and generates tokens with it. It imports torch only when used."""

import ctypes
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

_SIZES = "tokens sequences rows pages page_size max_pages table_stride page_stride token_stride head_stride"
_POINTERS = (
    "token_ids q_offsets lengths table row_ids temperature seed offset out weights k_cache v_cache block_outputs"
)
_AllReduce = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int64, c_void_p)
_AllGather = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int64, c_void_p)
_OnOperation = CFUNCTYPE(None, c_void_p, c_char_p)
_LOGITS, _TOKENS, _HIDDEN = range(3)
_REFUSED = 1
_USUAL_PAGE = 16
_PREFILL_TOKENS = 8192  # in one step of `generate`, unless a single prompt has more
_STEPS_BETWEEN_CHECKS = 8  # for EOS, each of which waits for the GPU


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in _SIZES.split()),
        *((name, c_void_p) for name in _POINTERS.split()),
        *(("all_reduce", _AllReduce), ("all_gather", _AllGather), ("on_operation", _OnOperation)),
        *(("user", c_void_p), ("head", c_int64)),
    )


class _Weight(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_char_p), ("bytes", c_size_t))


class Sizes(NamedTuple):
    """Describes a library's step. The types are PyTorch's names, and `kv_heads` are one GPU's."""

    dtype: str
    kv_dtype: str
    blocks: int
    hidden: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    logits: int
    long_after: int | None
    tp: int
    weight_count: int
    latent_dim: int = 0  # if not 0, V is this many of K's first columns


class Cache(NamedTuple):
    """Holds K and V, each blocks x pages x page size x KV heads x head size. A latent V is a view of K."""

    k: "Tensor"
    v: "Tensor"


def _addresses(values: Iterable[int]) -> "ctypes.Array[c_void_p]":
    listed = list(values)
    return (c_void_p * len(listed))(*listed)


class StepRunner:
    """Runs a model's step on one GPU's packed `weights`.

    With tensor parallelism, `all_reduce(x)` sums a tensor in place and `all_gather(out, x)` stores every GPU's tensor,
    both on the current stream, as torch.distributed's all_reduce and all_gather_into_tensor do.
    """

    _Refused: type[Exception] = ValueError
    _Failed: type[Exception] = RuntimeError

    def __init__(
        self,
        library: tuple[ctypes.CDLL, str, Sizes],
        weights: Mapping[str, "Tensor"],
        eos_token_ids: Sequence[int] = (),
        all_reduce: Callable[["Tensor"], object] | None = None,
        all_gather: Callable[["Tensor", "Tensor"], object] | None = None,
    ) -> None:
        handle, name, self.sizes = self.library = library
        self.weights, self.eos_token_ids = dict(weights), list(eos_token_ids)
        self.on_operation: Callable[[str], object] | None = None  # is given each one's name before it is queued
        self._collectives = all_reduce, all_gather
        if self.sizes.tp > 1 and not (all_reduce and all_gather):
            raise self._Refused(f"the model is split over {self.sizes.tp} GPUs. Pass all_reduce and all_gather.")
        self._last_error, listed = handle[f"{name}_last_error"], handle[f"{name}_weights"]
        self._last_error.restype, listed.restype = c_char_p, POINTER(_Weight)
        self._step, self._workspace_size = handle[f"{name}_step"], handle[f"{name}_step_workspace_size"]
        self._step.argtypes = POINTER(_Arguments), c_void_p, c_size_t, c_void_p
        self._workspace_size.argtypes = POINTER(_Arguments), POINTER(c_size_t), c_void_p
        wanted = {own.name.decode(): own.bytes for own in listed()[: self.sizes.weight_count]}
        for title, size in wanted.items():
            if (tensor := self.weights.get(title)) is None or tensor.nbytes != size or not tensor.is_contiguous():
                raise self._Refused(
                    f"the weights lack {title}, of {size} contiguous bytes. Pack the model that was exported."
                )
        if (
            len(devices := {self.weights[title].device for title in wanted}) > 1
            or min(own.type for own in devices) != "cuda"
        ):
            raise self._Refused(
                f"the weights are on {' and '.join(sorted(map(str, devices)))}, but must be on one GPU."
            )
        self.device = devices.pop()
        self._addresses = _addresses(self.weights[title].data_ptr() for title in wanted)

    def new_cache(self, pages: int, page_size: int = _USUAL_PAGE) -> Cache:
        """Returns an empty cache for `pages * page_size` tokens."""
        import torch

        if pages < 1 or page_size < 1:
            raise self._Refused("a cache has at least one page, of at least one token.")
        sizes = self.sizes
        shape = 1 if sizes.latent_dim else 2, sizes.blocks, pages, page_size, sizes.kv_heads, sizes.head_dim
        sides = torch.zeros(shape, dtype=getattr(torch, sizes.kv_dtype), device=self.device)
        return Cache(sides[0], sides[0, ..., : sizes.latent_dim] if sizes.latent_dim else sides[1])

    def _array(self, name: str, value: Any, dtype: str, *shape: int | None) -> "Tensor":
        """Returns a tensor on the GPU. One that already has the type, and is contiguous, is not copied."""
        import torch

        tensor = torch.as_tensor(value)
        if dtype.startswith("int") and tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
            raise self._Refused(f"{name} is {tensor.dtype}, but must hold integers.")
        if tensor.dim() != len(shape) or any(own not in (None, tensor.shape[i]) for i, own in enumerate(shape)):
            wanted = " x ".join("any length" if own is None else str(own) for own in shape)
            raise self._Refused(f"{name} has shape {tuple(tensor.shape)}, but must be {wanted}.")
        return tensor.to(self.device, getattr(torch, dtype)).contiguous()

    def _check(self, cache: Cache) -> None:
        sizes, (k, v) = self.sizes, cache
        fixed = (*k.shape[:1], *k.shape[3:]) == (sizes.blocks, sizes.kv_heads, sizes.head_dim)
        v = k if sizes.latent_dim else v  # which the step does not read
        is_alike = (k.shape, k.stride(), k.dtype, k.device) == (v.shape, v.stride(), v.dtype, v.device)
        if not (
            fixed
            and is_alike
            and k.stride(4) == 1
            and str(k.dtype) == f"torch.{sizes.kv_dtype}"
            and k.device == self.device
        ):
            shape = f"{sizes.blocks} x pages x page size x {sizes.kv_heads} x {sizes.head_dim}"
            sides = "K must" if sizes.latent_dim else "K and V must each"
            raise self._Refused(f"{sides} be {shape}, in {sizes.kv_dtype} on {self.device}. Use new_cache.")

    def _hooks(self, args: _Arguments, workspace: "Tensor", errors: list[BaseException]) -> None:
        """Gives C the callbacks. An exception cannot cross C, so one is kept in `errors`."""
        import torch

        def view(address: int, count: int) -> "Tensor":
            return workspace[address - workspace.data_ptr() :][: 2 * count].view(getattr(torch, self.sizes.dtype))

        def guarded(function: Callable[..., object], *arguments: object) -> int:
            try:
                function(*arguments)
            except BaseException as error:
                errors.append(error)
            return len(errors)

        (reduce, gather), tp = self._collectives, self.sizes.tp
        if reduce and gather:
            args.all_reduce = _AllReduce(lambda _, data, count, __: guarded(reduce, view(data, count)))
            args.all_gather = _AllGather(
                lambda _, own, to, count, __: guarded(gather, view(to, tp * count), view(own, count))
            )
        if told := self.on_operation:
            args.on_operation = _OnOperation(lambda _, name: guarded(told, name.decode()))

    def _run(self, head: int, batch: Sequence[Any], cache: Cache, rows: Any, blocks: Any, **sampling: Any) -> "Tensor":
        import torch

        given = {
            "token_ids": self._array("tokens", batch[0], "int32", None),
            "lengths": self._array("lengths", batch[2], "int32", None),
        }
        sizes, tokens, sequences = self.sizes, len(given["token_ids"]), len(given["lengths"])
        given["q_offsets"] = self._array("q_offsets", batch[1], "int32", sequences + 1)
        given["table"] = self._array("table", batch[3], "int32", sequences, None)
        if rows is not None:
            given["row_ids"] = self._array("rows", rows, "int32", None)
        count, dtype = len(given.get("row_ids", given["lengths"])), getattr(torch, sizes.dtype)
        if not count and sequences:  # C reads no rows as each sequence's last
            return self._run(head, batch, cache, [-1], blocks, **dict.fromkeys(sampling, 0))[:0]
        for name, value in sampling.items():
            own = "float32" if name == "temperature" else "int64"
            if isinstance(value, numbers.Real):
                value = torch.full((count,), value, dtype=getattr(torch, own), device=self.device)
            given[name] = self._array(name, value, own, count)
        shape = {_LOGITS: (count, sizes.logits), _TOKENS: (count,), _HIDDEN: (tokens, sizes.hidden)}[head]
        given["out"] = torch.empty(shape, dtype=torch.int32 if head == _TOKENS else dtype, device=self.device)
        self._check(cache)
        if blocks is not None and (blocks.shape, blocks.dtype, blocks.is_contiguous()) != (
            (sizes.blocks, tokens, sizes.hidden),
            dtype,
            True,
        ):
            raise self._Refused(
                f"block_outputs must be a contiguous {sizes.blocks} x {tokens} x {sizes.hidden} of {dtype}."
            )

        stacked = {"k_cache": cache.k} | ({} if sizes.latent_dim else {"v_cache": cache.v})
        stacked |= {} if blocks is None else {"block_outputs": blocks}
        lists = {"weights": self._addresses}
        for name, stack in stacked.items():
            pitch = stack.stride(0) * stack.element_size()
            lists[name] = _addresses(stack.data_ptr() + block * pitch for block in range(sizes.blocks))
        pointers = {name: own.data_ptr() for name, own in given.items()} | {
            n: ctypes.addressof(own) for n, own in lists.items()
        }
        paging = *cache.k.shape[1:3], given["table"].shape[1], 0, *cache.k.stride()[1:4]
        args, needed = _Arguments(tokens, sequences, count, *paging, head=head, **pointers), c_size_t()
        errors: list[BaseException] = []
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream().cuda_stream
            if not (status := self._workspace_size(args, needed, stream)):
                workspace = torch.empty(needed.value, dtype=torch.uint8, device=self.device)
                self._hooks(args, workspace, errors)
                status = self._step(args, workspace.data_ptr(), needed, stream)
        if errors:
            raise errors[0]
        if status:
            raise (self._Refused if status == _REFUSED else self._Failed)(self._last_error().decode(errors="replace"))
        return given["out"]

    def __call__(
        self,
        tokens: Any,
        q_offsets: Any,
        lengths: Any,
        table: Any,
        cache: Cache,
        *,
        rows: Any = None,
        block_outputs: Any = None,
    ) -> "Tensor":
        """Appends packed tokens to the cache, and returns the logits of `rows`: by default, of each sequence's last.

        `block_outputs`, a tensor of blocks x tokens x hidden, receives each block's output.
        """
        return self._run(_LOGITS, (tokens, q_offsets, lengths, table), cache, rows, block_outputs)[
            :, : self.sizes.vocabulary
        ]

    def sample(
        self,
        tokens: Any,
        q_offsets: Any,
        lengths: Any,
        table: Any,
        cache: Cache,
        *,
        rows: Any = None,
        temperature: Any = 0.0,
        seed: Any = 0,
        offset: Any = 0,
    ) -> "Tensor":
        """Returns a token for each row, not its logits. The last three are numbers, or have a value for each row."""
        batch = tokens, q_offsets, lengths, table
        return self._run(_TOKENS, batch, cache, rows, None, temperature=temperature, seed=seed, offset=offset)

    def hidden_states(self, tokens: Any, q_offsets: Any, lengths: Any, table: Any, cache: Cache) -> "Tensor":
        """Returns every token's state after the last norm, and leaves the head off."""
        return self._run(_HIDDEN, (tokens, q_offsets, lengths, table), cache, None, None)

    def _prompts(self, prompts: Any) -> list[list[int]]:
        try:
            texts = [
                list(map(range(self.sizes.vocabulary).index, own.tolist() if hasattr(own, "tolist") else own))
                for own in prompts
            ]
        except (TypeError, ValueError):
            texts = [[]]
        if not all(texts):
            raise self._Refused(
                f"prompts is a list of lists, each of one or more token ids below {self.sizes.vocabulary}."
            )
        return texts

    def _prefill(
        self, texts: list[list[int]], table: "Tensor", cache: Cache, sampling: dict[str, "Tensor"]
    ) -> "Tensor":
        """Returns each text's next token. A text is never cut, since the length of a step can decide its RoPE."""
        import torch

        drawn, first = [], 0
        while first < len(texts):
            ends = list(itertools.accumulate(map(len, texts[first:])))
            own = slice(first, first := first + max(sum(end <= _PREFILL_TOKENS for end in ends), 1))
            batch = list(itertools.chain(*texts[own])), [0, *ends[: len(texts[own])]], list(map(len, texts[own]))
            drawn.append(
                self.sample(*batch, table[own], cache, **{name: value[own] for name, value in sampling.items()})
            )
        return torch.cat(drawn)

    def _drawn(
        self, texts: list[list[int]], table: "Tensor", cache: Cache, sampling: dict[str, "Tensor"]
    ) -> Iterator["Tensor"]:
        """Yields every text's next token, step after step. Decode is a captured graph, unless it has collectives."""
        import torch

        tokens = self._prefill(texts, table, cache, sampling)
        yield tokens.clone()
        offsets = torch.arange(len(texts) + 1, dtype=torch.int32, device=self.device)
        lengths = self._array("lengths", list(map(len, texts)), "int32", None)

        def advance() -> None:
            lengths.add_(1)
            sampling["offset"].add_(1)
            tokens.copy_(self.sample(tokens, offsets, lengths, table, cache, **sampling))

        if self.sizes.tp == 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                advance()
        while True:
            graph.replay() if self.sizes.tp == 1 else advance()
            yield tokens.clone()

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        eos_token_ids: Iterable[int] | None = None,
    ) -> list[list[int]]:
        """Returns each prompt's new tokens, up to and including the first EOS. A temperature of 0 is greedy.

        Prompt i draws with `seed + i`. Without a seed, one comes from PyTorch's generator.
        """
        import torch

        prompts, stops = self._prompts(prompts), set(self.eos_token_ids if eos_token_ids is None else eos_token_ids)
        if not isinstance(max_new_tokens, numbers.Integral) or max_new_tokens < 0 or not 0 <= temperature < math.inf:
            raise self._Refused(
                "max_new_tokens is a whole number and temperature a finite one, and neither is negative."
            )
        new: list[list[int]] = [[] for _ in prompts]
        if not prompts:
            return new
        pages = [-(-(len(prompt) + max_new_tokens) // _USUAL_PAGE) for prompt in prompts]
        with torch.cuda.device(self.device):
            cache, firsts = self.new_cache(sum(pages)), torch.tensor([0, *itertools.accumulate(pages)][:-1])
            table = (firsts[:, None] + torch.arange(max(pages))).to(self.device, torch.int32)
            first_seed = seed if seed is not None else int(torch.randint(1 << 62, ())) if temperature else 0
            sampling = {"seed": first_seed + torch.arange(len(prompts), device=self.device)}
            sampling["temperature"] = torch.full((len(prompts),), float(temperature), device=self.device)
            drawn: Iterator[Tensor] | None = None
            while len(new[0]) < max_new_tokens and not all(stops.intersection(own) for own in new):
                # A text that outgrows longrope's first frequencies is run again with the second, as in transformers.
                limit = self.sizes.long_after
                room = [limit + 1 - len(prompt) - len(new[0]) for prompt in prompts] if limit else []
                if drawn is None or 0 in room:
                    sampling["offset"] = torch.full((len(prompts),), len(new[0]), device=self.device)
                    drawn = self._drawn([a + b for a, b in zip(prompts, new, strict=True)], table, cache, sampling)
                count = min(max_new_tokens - len(new[0]), _STEPS_BETWEEN_CHECKS, *(own for own in room if own > 0))
                for own, more in zip(new, torch.stack(list(itertools.islice(drawn, count)), 1).tolist(), strict=True):
                    own += more
        return [own[: next((i + 1 for i, token in enumerate(own) if token in stops), len(own))] for own in new]
