//! A picture of a size that a model can be shown.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat};
use toolyard_catalog::MAX_IMAGE_BYTES;

pub struct Picture {
    pub png: Vec<u8>,
    pub width: u32,
    pub height: u32,
}

impl Picture {
    /// Scaled down to `max_width`, and further for as long as it is too large.
    pub fn of(mut image: DynamicImage, mut max_width: u32) -> anyhow::Result<Self> {
        loop {
            if image.width() > max_width {
                image = image.thumbnail(max_width, image.height());
            }
            let mut png = Vec::new();
            image.write_to(&mut Cursor::new(&mut png), ImageFormat::Png)?;
            if png.len() <= MAX_IMAGE_BYTES {
                return Ok(Self { png, width: image.width(), height: image.height() });
            }
            max_width = image.width() * 2 / 3;
        }
    }
}
