accelerator: gpu
devices: auto # every GPU of the node
num_nodes: 1
strategy: ddp
