"""Judging GPUs, and the RDMA ports and transports between them."""
