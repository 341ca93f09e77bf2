"""OpenCV, which reads and writes images in C++."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access

opens_in_c("cv2", "imread", "0 filename", Access.READ)
opens_in_c("cv2", "imwrite", "0 filename", Access.SAVE)
