"""Writers of vendor TIFF formats: NDPI, SCN, Philips and BIF."""

import io
import re
import struct

import cv2
import numpy as np
import tifffile
from PIL import Image

JPEG_OPTIONS = {
    "tile": (64, 64),
    "compression": "jpeg",
    "compressionargs": {"level": 95},
    "photometric": "rgb",
    "metadata": None,
}
BLACK_IMAGE = np.zeros((128, 128, 3), np.uint8)


def downsample_by_2(pixels):
    return cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def write_ndpi(path, planes, is_fluorescence=False):
    """Write `{z offset: pixels}` at 0.5 µm. Each level is one JPEG, with a restart marker every 64 pixels."""
    pages = [
        (20 / 2**level, z, downsample_by_2(plane) if level else plane)
        for level in (0, 1)
        for z, plane in planes.items()
    ]
    content = bytearray(struct.pack("<2sHQ", b"II", 42, 0))
    next_ifd_pointer = 4
    for magnification, z, pixels in [*pages, (-1, 0, BLACK_IMAGE)]:
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "JPEG", quality=95, subsampling=0, restart_marker_blocks=8)
        jpeg = stream.getvalue()
        scan_start = jpeg.index(b"\xff\xda") + 14
        restart_offsets = [
            scan_start,
            *(scan_start + marker.end() for marker in re.finditer(rb"\xff[\xd0-\xd7]", jpeg[scan_start:])),
        ]
        height, width = pixels.shape[:2]
        tags = {
            256: (4, "I", width),
            257: (4, "I", height),
            258: (3, "3H", 8, 8, 8),
            259: (3, "H", 7),
            262: (3, "H", 6),
            271: (2, "10s", b"Hamamatsu"),
            273: (4, "I", len(content)),
            277: (3, "H", 3),
            278: (4, "I", height),
            279: (4, "I", len(jpeg)),
            282: (5, "2I", int(1000 * abs(magnification)), 1),
            283: (5, "2I", int(1000 * abs(magnification)), 1),
            296: (3, "H", 3),
            305: (2, "9s", b"NDP.scan"),
            65420: (4, "I", 1),
            65421: (11, "f", magnification),
            65424: (9, "i", z),
            65426: (4, f"{len(restart_offsets)}I", *restart_offsets),
        } | ({65434: (2, "5s", b"DAPI")} if is_fluorescence else {})
        content += jpeg
        entries = b""
        for tag, (field_type, layout, *values) in tags.items():
            value = struct.pack(f"<{layout}", *values)
            count = len(value) // {2: 1, 3: 2, 5: 8}.get(field_type, 4)
            entries += struct.pack(
                "<HHI4s", tag, field_type, count, struct.pack("<I", len(content)) if value[4:] else value
            )
            content += value if value[4:] else b""
        struct.pack_into("<Q", content, next_ifd_pointer, len(content))
        next_ifd_pointer = len(content) + 2 + len(entries)
        content += struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags))
    path.write_bytes(content)
    return path


def write_scn(path, regions):
    """Write `{(y, x) origin: focal planes}` at 0.5 µm, after a macro image."""
    pages = []
    images = ""
    for (y, x), planes in [((0, 0), [BLACK_IMAGE]), *regions.items()]:
        height, width = (500 * length for length in planes[0].shape[:2]) if pages else (2_048_000, 2_048_000)
        dimensions = ""
        for z, pixels in enumerate(planes):
            for level, level_pixels in enumerate((pixels, downsample_by_2(pixels))):
                size = f'sizeX="{level_pixels.shape[1]}" sizeY="{level_pixels.shape[0]}"'
                dimensions += f'<dimension {size} r="{level}" z="{z}" ifd="{len(pages)}"/>'
                pages.append(level_pixels)
        images += (
            f'<image name="image{len(pages)}"><creationDate>2020</creationDate><device model="SCN400" version="1"/>'
            f'<pixels>{dimensions}</pixels><view sizeX="{width}" sizeY="{height}" offsetX="{500 * x}" '
            f'offsetY="{500 * y}"/><scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>'
            "<illuminationSettings><numericalAperture>0.4</numericalAperture><illuminationSource>brightfield"
            "</illuminationSource></illuminationSettings></scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="2048000" sizeY="2048000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for index, page in enumerate(pages):
            writer.write(page, description=None if index else xml, **JPEG_OPTIONS)
    return path


def write_philips(path, pixels):
    """Write two levels at 0.5 µm. The second is padded, so its shape does not determine its downsample factor."""

    def format_attribute(name, content):
        return f'<Attribute Name="{name}" Group="0x301D" Element="0x1000" PMSVR="IString">{content}</Attribute>'

    def format_spacing(mm):
        return format_attribute("DICOM_PIXEL_SPACING", f'"{mm}" "{mm}"')

    def format_objects(name, object_type, *contents):
        array = "".join(f'<DataObject ObjectType="{object_type}">{content}</DataObject>' for content in contents)
        return format_attribute(name, f"<Array>{array}</Array>")

    levels = format_objects(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", *map(format_spacing, (5e-4, 1e-3))
    )
    image = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + format_spacing(5e-4) + levels
    images = format_objects("PIM_DP_SCANNED_IMAGES", "DPScannedImage", image)
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, description=xml, software="Philips DP v1.0", **JPEG_OPTIONS)
        writer.write(np.pad(downsample_by_2(pixels), ((0, 64), (0, 64), (0, 0))), subfiletype=1, **JPEG_OPTIONS)
    return path


def write_bif(path, pixels, directions=("RIGHT", "UP"), level_count=1, icc_profile=None):
    """Write a 0.5 µm slide whose 64 px tiles overlap by 16 px on both axes."""
    row_count, column_count = (-(-(size - 16) // 48) for size in pixels.shape[:2])
    padded = np.pad(pixels, ((0, 64), (0, 64), (0, 0)), "edge")
    mosaic = np.vstack(
        [np.hstack([padded[48 * y :, 48 * x :][:64, :64] for x in range(column_count)]) for y in range(row_count)],
    )
    # Tiles are numbered from the bottom left, in serpentine order.
    joints = [(directions[0], 2, 16, 0), (directions[1], 2 * column_count, 0, 16)]
    joints_xml = "".join(
        f'<TileJointInfo Direction="{direction}" Tile1="1" Tile2="{neighbor}" '
        f'OverlapX="{x}" OverlapY="{y}" Confidence="99"/>'
        for direction, neighbor, x, y in joints
    )
    stitching = (
        f'<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="64" Height="64" NumRows="{row_count}" '
        f'NumCols="{column_count}" Pos-X="0" Pos-Y="0">{joints_xml}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for image, description, xml in (
            (BLACK_IMAGE, "Label Image", '<iScan Magnification="20" ScanRes="0.5"/>'),
            (mosaic, "level=0 mag=20 quality=95", stitching),
        ):
            xmp_tag = (700, "B", len(xml), xml.encode(), False)
            writer.write(image, description=description, extratags=[xmp_tag], iccprofile=icc_profile, **JPEG_OPTIONS)
        for level in range(1, level_count):
            mosaic = downsample_by_2(mosaic)
            writer.write(mosaic, description=f"level={level} mag={20 / 2**level} quality=95", **JPEG_OPTIONS)
    return path
