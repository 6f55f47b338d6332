"""A system of your own: a convolutional autoencoder."""

from torch import nn

from hana_models import Codec

encoder = nn.Sequential(
    nn.Conv2d(3, 32, 4, stride=2, padding=1),
    nn.PReLU(),
    nn.Conv2d(32, 32, 4, stride=2, padding=1),
    nn.PReLU(),
    nn.Conv2d(32, 8, 3, padding=1),  # 8 x 8 x 8 reals for 32 x 32 pixels: a ratio of 1/12
    nn.GroupNorm(1, 8, affine=False),
)
decoder = nn.Sequential(
    nn.Conv2d(8, 32, 3, padding=1),
    nn.PReLU(),
    nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1),
    nn.PReLU(),
    nn.ConvTranspose2d(32, 3, 4, stride=2, padding=1),
    nn.Sigmoid(),
)
MODEL = Codec.from_modules(encoder, decoder, name="mine")
