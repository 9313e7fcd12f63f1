"""The shared workloads wired for each system: one module a system, one function a workload."""
