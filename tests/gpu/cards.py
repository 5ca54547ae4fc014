"""Compile-only GPUs, described to XLA by their published figures."""

from jax.experimental import topologies

CARDS = {
    # name: compute capability, SMs, float32 lanes in each, GHz, threads and KiB of shared memory
    # in each, KiB of it for one block, MiB of L2, MiB of memory, GB/s
    "Tesla T4": ((7, 5), 40, 64, 1.59, 1024, 64, 64, 4, 15_095, 320),
    "NVIDIA L4": ((8, 9), 58, 128, 2.04, 1536, 100, 99, 48, 22_700, 300),
}


def compile_only(name):
    (major, minor), cores, lanes, ghz, threads, shared, opt_in, cache, memory, speed = CARDS[name]
    figures = {
        "core_count": cores,
        "fpus_per_core": lanes,
        "clock_rate_ghz": ghz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": opt_in * 2**10,
        "shared_memory_per_core": shared * 2**10,
        "l2_cache_size": cache * 2**20,
        "device_memory_size": memory * 2**20,
        "memory_bandwidth": speed * 10**9,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
    }
    fields = " ".join(f"{field}: {value}" for field, value in figures.items())
    config = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{name}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]
