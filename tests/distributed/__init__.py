"""The hccl backend. All traffic stays on loopback, or in network namespaces made here."""
