"""CHMNet: multi-scale correlation, convolutional Hough voting and keypoint transfer."""
