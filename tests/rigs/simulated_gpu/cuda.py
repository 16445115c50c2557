"""The Python half of `torch.cuda`, over the devices of cuda.cpp."""

import socket
from types import SimpleNamespace

import torch


def replace_cuda(native, count):
    cuda, accelerator = torch.cuda, torch.accelerator

    def index(device=None):
        found = torch.device(device).index if isinstance(device, str | torch.device) else device
        return accelerator.current_device_index() if found is None else found

    def properties(device=None):
        cuda._lazy_init()
        sizes = {"major": 9, "minor": 0, "total_memory": 80 << 30, "multi_processor_count": 132}
        sizes |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return SimpleNamespace(name="Simulated GPU", uuid=f"{socket.gethostname()}-{index(device)}", **sizes)

    def with_context(query):
        def ask(device=None):
            native.make_context(index(device))
            return query(index(device))

        return ask

    def set_stream(stream):
        accelerator.set_device_index(stream.device_index)  # as torch's does, which makes a context
        accelerator.set_stream(stream)

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **known):
            return super().__new__(
                cls, **known or {"device": torch.device("cuda", index(device)), "priority": priority}
            )

    class Event(torch.Event):
        def __new__(cls, *args, **options):
            return super().__new__(cls, "cuda")

    def resize(storage, size, original=torch.UntypedStorage.resize_):
        if storage.device.type != "cuda":
            return original(storage, size)
        native.resize(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    def clone(storage, original=torch.UntypedStorage.clone):
        if storage.device.type != "cuda":
            return original(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    def restore(storage, location):
        if location.startswith("cuda"):
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).to(location).untyped_storage()
        return None

    torch.serialization.register_package(1, lambda storage: None, restore)
    states = [torch.zeros(16, dtype=torch.uint8) for _ in range(count)]
    vars(cuda).update(
        Stream=Stream,
        Event=Event,
        set_stream=set_stream,
        get_device_properties=properties,
        _exchange_device=native.exchange_device,
        _maybe_exchange_device=native.exchange_device,
        empty_cache=native.empty_cache,
        _lazy_init=lambda: setattr(cuda, "_initialized", True),
        current_device=index,
        device_count=lambda: count,
        set_device=lambda device: accelerator.set_device_index(index(device)),
        current_stream=with_context(accelerator.current_stream),
        default_stream=lambda device=None: Stream(stream_id=0, device_index=index(device), device_type=1),
        synchronize=lambda device=None: accelerator.synchronize(index(device)),
        mem_get_info=with_context(lambda device: (80 << 30, 80 << 30)),
        get_rng_state=lambda device="cuda": states[index(device)].clone(),
        set_rng_state=lambda state, device="cuda": states[index(device)].copy_(state),
        memory_allocated=lambda device=None: native.memory(index(device), False),
        max_memory_allocated=lambda device=None: native.most_allocated(index(device)),
        reset_peak_memory_stats=lambda device=None: native.reset_most_allocated(index(device)),
        **dict.fromkeys(
            ("memory_reserved", "max_memory_reserved"), lambda device=None: native.memory(index(device), True)
        ),
        **dict.fromkeys(("is_available", "is_bf16_supported"), lambda *args, **options: True),
        **dict.fromkeys(
            ("manual_seed", "manual_seed_all", "is_current_stream_capturing"),
            lambda *args: False,
        ),
    )
    cuda.random.get_rng_state, cuda.random.set_rng_state = cuda.get_rng_state, cuda.set_rng_state
    accelerator.empty_cache, torch.UntypedStorage.resize_ = native.empty_cache, resize
    torch.UntypedStorage.clone = clone
    torch._C._cuda_hasPrimaryContext = lambda device: device in native.contexts()
    torch._C._cuda_getDevice, torch._C._cuda_getDeviceCount = index, cuda.device_count
    # What only CUDA builds have: integer histograms, and DataParallel's copies.
    histc, cuda.nccl.is_available = torch.histc, lambda tensors: False
    torch.histc = lambda values, *args, **options: histc(values.double(), *args, **options).to(values.dtype)
    torch._C._broadcast_coalesced = lambda tensors, devices, _: [
        [x.detach().to(target) for x in tensors] for target in devices
    ]
    torch._C._scatter = lambda tensor, devices, _, dim, __: [
        x.to(target) for x, target in zip(tensor.chunk(len(devices), dim), devices, strict=False)
    ]
    torch._C._gather = lambda tensors, dim, device: torch.cat(
        [target.to("cpu" if device == -1 else device) for target in tensors], dim
    )
    torch._C._cuda_getCurrentRawStream = lambda device: cuda.current_stream(device).stream_id
