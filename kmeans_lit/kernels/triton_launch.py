"""What differs between a launch on a GPU and one in Triton's interpreter."""

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
LEAST_SHARED_BYTES = 99 * 1024  # per program, on any card from compute capability 8.0 on


def row_block(on_gpu: int) -> int:
    """Return the rows per program. The interpreter's time goes by the number of programs, not by their size."""
    return 16 * on_gpu if INTERPRETED else on_gpu


def column_block(width: int, most: int) -> int:
    return min(most, triton.next_power_of_2(width))


def loop_bound(count: int) -> int | tl.constexpr:
    """The interpreter cannot loop up to a run-time number under NumPy 2.4; a GPU would recompile for a constant."""
    return tl.constexpr(count) if INTERPRETED else count


def shared_bytes(device: torch.device) -> int:
    """Return the shared memory that one program may use."""
    if device.type != "cuda":
        return LEAST_SHARED_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
