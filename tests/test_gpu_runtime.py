"""Buffers, the stream and graph capture on real hardware. They need only cuda-bindings."""

import numpy as np
import pytest

from whitecap.engines.cuda import Buffer, Cuda, has_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")]


def test_a_captured_graph_reads_what_was_uploaded_after_the_capture():
    cuda, size = Cuda(), 4 << 20
    source, target = Buffer(cuda), Buffer(cuda)
    copy = target.reserve(size), source.reserve(size), size, cuda.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
    replay = cuda.capture(lambda: cuda.call("cudaMemcpyAsync", *copy, cuda.stream) is None)
    for seed in range(3):
        wanted = np.random.default_rng(seed).random(size // 4, np.float32)
        sent = wanted.copy()
        cuda.upload(sent, source.address)
        sent[:] = 0  # an upload must not need its array afterwards
        replay()
        assert np.array_equal(cuda.download(target.address, wanted.shape, "float32"), wanted)


def test_a_failed_capture_leaves_the_stream_usable():
    cuda = Cuda()
    assert cuda.capture(lambda: bool(cuda.api.cudaStreamSynchronize(cuda.stream))) is None
    buffer = Buffer(cuda)
    cuda.upload(np.arange(4, dtype=np.int32), buffer.reserve(16))
    assert cuda.download(buffer.address, (4,), "int32").tolist() == [0, 1, 2, 3]
