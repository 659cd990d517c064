"""The heads of Faster R-CNN, from the backbone's features to losses, candidates and detections.

See Ren et al. (2015), "Faster R-CNN: Towards Real-Time Object Detection with Region Proposal
Networks". The region proposal network (RPN) scores fixed anchor boxes and moves them. The best
become proposals. The box head pools the features inside each such region, and gives it class logits
and a box for each class.

`StockHeads` runs these steps by the model's own methods. `LeanHeads` gives the same for a model
whose parts are torchvision's own, in this order:

    feature_table   The feature pyramid as one table
    sparse_rpn      The RPN's outputs
    proposals       The best anchors, after NMS
    losses          The sampled anchors and regions, and the four training losses on them
    roi_pooling     RoIAlign
    box_head        The regions' logits and deltas
    suppression     The detections

In shapes, B counts images, N boxes, C channels, and K classes unless a file says otherwise.
"""
