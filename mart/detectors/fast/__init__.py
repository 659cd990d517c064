"""Fast paths: quicker ways to the outputs and gradients of a stock torchvision model.

Each one does the model's own arithmetic in another order, or skips work whose result is known to be
zero or unused, so it differs from the model by rounding only. It replaces no module and changes no
weight. Each first checks whether it applies, and otherwise the module itself runs.

    folding    A ResNet and its feature pyramid, with the frozen norms folded into the convolutions
    winograd   Wide 3x3 convolutions on a CPU
    products   Large matrix products on a CPU
    rcnn/      The heads of Faster R-CNN
    box_coding, prepared   Box arithmetic and cached tensors, which the others share

On a GPU, two things cost more than arithmetic: launching many small operators, and a sync, at which
the host waits for the device to learn a value or a shape. Much of this package avoids those two.
"""
