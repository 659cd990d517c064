"""The process and the machine: devices, ranks, memory, seeds and the console."""
