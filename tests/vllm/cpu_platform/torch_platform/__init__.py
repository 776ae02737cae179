def detect():
    return "torch_platform.platform.TorchPlatform"
