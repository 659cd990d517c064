# small_faster_rcnn with nothing to download, at the size of the synthetic scenes.
defaults: [small_faster_rcnn, _self_]

backbone_weights: null
trainable_backbone_layers: 5
min_size: 144
max_size: 256
