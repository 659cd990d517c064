# Each kind at each severity. Needs the extra `corruptions`. save_images counts for each of them.
corruptions:
  _target_: mart.attacks.corruptions
  kinds: [gaussian_noise, shot_noise, impulse_noise, defocus_blur, glass_blur, motion_blur,
    zoom_blur, snow, frost, fog, brightness, contrast, elastic_transform, pixelate,
    jpeg_compression]
  severities: [1, 2, 3, 4, 5]
  save_images: 1
