"""Quicker ways through the heads of a stock Faster R-CNN."""
