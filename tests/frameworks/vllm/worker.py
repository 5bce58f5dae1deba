from contextlib import nullcontext

from vllm.v1.worker.cpu_worker import CPUWorker


class HostWorker(CPUWorker):
    """It drives the GPU's model runner, whose Triton kernels the interpreter takes."""

    def shutdown(self):
        """vLLM's would load the CUDA driver."""

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return nullcontext()
