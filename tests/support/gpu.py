import torch

from hotrow.plugin import _native


def stream():
    return torch.cuda.current_stream().cuda_stream


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device="cuda")


def look_up(cache, keys, out):
    wide, half = keys.dtype == torch.int64, out.dtype == torch.float16
    _native.lookup_async(cache, keys.data_ptr(), wide, keys.numel(), out.data_ptr(), half, stream())
    return out


def summing(bags):
    return _native.Pooling(_native.Combiner.__members__["sum"], bags, 0, 0, None)


def request(cache, keys, out, pooling=None, live=None, **options):
    return _native.LookupRequest(
        cache,
        keys.data_ptr(),
        keys.dtype == torch.int64,
        keys.numel(),
        out.data_ptr(),
        out.dtype == torch.float16,
        pooling or _native.Pooling(),
        0 if live is None else live.data_ptr(),
        keys.shape[1:].numel(),
        **options,
    )
