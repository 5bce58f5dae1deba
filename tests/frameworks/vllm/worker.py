from contextlib import nullcontext

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager


class HostWorker(CPUWorker):
    """It drives the GPU's model runner, whose Triton kernels the interpreter takes."""

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)  # as a GPU's worker does, for the experts

    def shutdown(self):
        """vLLM's would load the CUDA driver."""

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return nullcontext()
