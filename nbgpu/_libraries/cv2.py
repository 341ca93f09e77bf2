"""OpenCV, which reads and writes images in C++."""

from nbgpu._files.accesses import Access, opens_in_c

opens_in_c("cv2", "imread", "0 filename", Access.READ)
opens_in_c("cv2", "imwrite", "0 filename", Access.SAVE)
