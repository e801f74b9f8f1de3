import cv2
import pytest
import torch

from stn import geometry
from tests.geometry.helpers import pixel_centers, random_mapping, random_points

close = torch.testing.assert_close
both_conventions = pytest.mark.parametrize("align_corners", [False, True])


@both_conventions
def test_pixel_centers_are_whole_numbers(align_corners):
    centers = pixel_centers((3, 4, 5), align_corners)[0]
    pixels = geometry.to_pixels(centers, (3, 4, 5), align_corners)
    close(pixels[2, 1, 3], torch.tensor([3.0, 1.0, 2.0]).double())
    close(geometry.to_normalized(pixels, (3, 4, 5), align_corners), centers)


@both_conventions
@pytest.mark.parametrize("name", ["affine", "projective"])
def test_opencv_gives_the_same_image_with_the_pixel_matrix(name, align_corners):
    mapping = random_mapping(name, 2, count=1, strength=4)
    image = torch.rand(1, 1, 20, 30, dtype=torch.float64)
    matrix = geometry.to_pixel_matrix(mapping.theta, (20, 30), (16, 12), align_corners)
    warp = cv2.warpAffine if name == "affine" else cv2.warpPerspective
    expected = warp(image[0, 0].float().numpy(), matrix[0].numpy(), (12, 16))
    actual = mapping.sample(image, (16, 12), align_corners=align_corners)
    # OpenCV 4 rounds positions to 1/32 of a pixel.
    close(actual[0, 0].float(), torch.from_numpy(expected), atol=0.04, rtol=0)


def test_an_opencv_rotation_becomes_theta():
    matrix = torch.from_numpy(cv2.getRotationMatrix2D((3.5, 3.5), 90, 1))[None]
    image = torch.rand(1, 1, 8, 8, dtype=torch.float64)
    rotated = geometry.MatrixMapping(geometry.from_pixel_matrix(matrix, 8)).sample(image)
    close(rotated, image.rot90(1, (2, 3)))


@both_conventions
@pytest.mark.parametrize("name", ["affine", "projective"])
def test_pixel_matrices_of_volumes(name, align_corners):
    mapping, sizes = random_mapping(name, 3), ((5, 6, 7), (4, 9, 3))
    matrix = geometry.to_pixel_matrix(mapping.theta, *sizes, align_corners)
    points = random_points(3, 3, 5)
    sources = geometry.to_pixels(mapping.to_input(points), sizes[0], align_corners)
    targets = geometry.to_pixels(points, sizes[1], align_corners)
    close(geometry.MatrixMapping(matrix).to_input(sources), targets)
    close(geometry.from_pixel_matrix(matrix, *sizes, align_corners), mapping.theta)
