# As Armory runs its CARLA weights: at the frames' own size.
defaults: [torchvision_faster_rcnn, _self_]

min_size: 960
max_size: 1280
