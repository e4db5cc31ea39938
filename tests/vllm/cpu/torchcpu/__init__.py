def register():
    return "torchcpu.platform.TorchCpuPlatform"
