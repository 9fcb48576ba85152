"""Writers of multi-file slides: MRXS, DICOM and OME-Zarr."""

import struct

import imagecodecs
import numpy as np
import zarr
from PIL import Image
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset

from tests.scanners.tiffs import BLACK_IMAGE, downsample_by_2

TILE_SIZE = 64


def split_into_tiles(pixels):
    """Return the edge-padded tiles of `pixels`, keyed by (row, column)."""
    padded = np.pad(pixels, ((0, -pixels.shape[0] % TILE_SIZE), (0, -pixels.shape[1] % TILE_SIZE), (0, 0)), "edge")
    origins = [(y, x) for y in range(0, pixels.shape[0], TILE_SIZE) for x in range(0, pixels.shape[1], TILE_SIZE)]
    return {(y // TILE_SIZE, x // TILE_SIZE): padded[y : y + TILE_SIZE, x : x + TILE_SIZE].copy() for y, x in origins}


def encode_jpeg(tile):
    return bytes(imagecodecs.jpeg8_encode(tile, level=95, subsampling="422"))


def write_mrxs(path, pixels, gaps=()):
    """Write a 0.5 µm slide at y 128, x 256 of a larger canvas, with a black preview as its .mrxs file.

    `gaps` are the (row, column) indices of unscanned tiles.
    """
    directory = path.with_suffix("")
    column_count = 32
    directory.mkdir()
    Image.fromarray(BLACK_IMAGE).save(path, "JPEG")
    data = b""
    entries = []
    for (row, column), tile in split_into_tiles(pixels).items():
        if (row, column) not in gaps:
            entries.append(
                struct.pack("<4I", (row + 2) * column_count + column + 4, len(data), len(encode_jpeg(tile)), 0)
            )
            data += encode_jpeg(tile)
    (directory / "Data0000.dat").write_bytes(data)
    # The root points to each level's list, which is an empty page and then a full one.
    pointers = struct.pack("<7I", 15, 0, 19, 0, 27, len(entries), 0)
    (directory / "Index.dat").write_bytes(b"01.02id" + pointers + b"".join(entries))
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID = id\nIMAGENUMBER_X = {column_count}\nIMAGENUMBER_Y = 16\nOBJECTIVE_MAGNIFICATION = 20\n"
        "[HIERARCHICAL]\nINDEXFILE = Index.dat\nHIER_COUNT = 1\nNONHIER_COUNT = 0\nHIER_0_NAME = Slide zoom level\n"
        "HIER_0_COUNT = 1\nHIER_0_VAL_0_SECTION = LEVEL_0\n[DATAFILE]\nFILE_COUNT = 1\nFILE_0 = Data0000.dat\n"
        "[LEVEL_0]\nOVERLAP_X = 0\nOVERLAP_Y = 0\nMICROMETER_PER_PIXEL_X = 0.5\nMICROMETER_PER_PIXEL_Y = 0.5\n"
        f"IMAGE_FORMAT = JPEG\nIMAGE_FILL_COLOR_BGR = 16777215\nDIGITIZER_WIDTH = {TILE_SIZE}\n"
        f"DIGITIZER_HEIGHT = {TILE_SIZE}\nIMAGE_CONCAT_FACTOR = 0\n",
        encoding="utf-8-sig",
    )
    return path


def create_dataset(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def write_dicom(directory, planes, name="{}.dcm", codec="jpeg", gaps=None, split=None):
    """Write a label image and two levels at 0.5 µm.

    Args:
        directory: The output directory.
        planes: The RGB image of each focal plane.
        name: The file name pattern, which is formatted with the instance's index.
        codec: "jpeg", "jpeg2000" or "raw".
        gaps: The (row, column) indices of unscanned tiles. If not None, the levels are TILED_SPARSE.
        split: "plane" for one file per focal plane, or "frames" for a concatenation of two files per level.
    """
    directory.mkdir(exist_ok=True)
    series = uid.generate_uid(entropy_srcs=[name, directory.name])
    instances = [_create_instance([BLACK_IMAGE], 1, codec, image_type="LABEL")]
    for mpp, level in ((0.5, planes), (1.0, [downsample_by_2(plane) for plane in planes])):
        if split == "plane":
            instances += [_create_instance([level[z]], mpp, codec, z=z) for z in reversed(range(len(level)))]
        elif split == "frames":
            instances += [_create_instance(level, mpp, codec, part=part) for part in (2, 1)]
        else:
            instances.append(_create_instance(level, mpp, codec, gaps=gaps))
    for index, instance in enumerate(instances):
        instance.SeriesInstanceUID = series
        instance.SOPInstanceUID = uid.generate_uid(entropy_srcs=[series, str(index)])
        instance.save_as(directory / name.format(index), enforce_file_format=True)
    return directory


def _create_instance(planes, mpp, codec, image_type="VOLUME", gaps=None, z=0, part=None):
    syntax, photometric, encode = {
        "jpeg": (uid.JPEGBaseline8Bit, "YBR_FULL_422", encode_jpeg),
        "jpeg2000": (
            uid.JPEG2000Lossless,
            "RGB",
            lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False),
        ),
        "raw": (uid.ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
    }[codec]
    tiles = [
        (index, tile)
        for plane in planes
        for index, tile in split_into_tiles(plane).items()
        if index not in (gaps or ())
    ]
    tiles = {None: tiles, 1: tiles[:5], 2: tiles[5:]}[part]
    frames = [bytes(encode(tile)) for _, tile in tiles]
    instance = create_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        PatientName="Confidential",
        ImageType=["ORIGINAL", "PRIMARY", image_type, "NONE"],
        DimensionOrganizationType="TILED_FULL" if gaps is None else "TILED_SPARSE",
        TotalPixelMatrixRows=planes[0].shape[0],
        TotalPixelMatrixColumns=planes[0].shape[1],
        TotalPixelMatrixFocalPlanes=len(planes),
        TotalPixelMatrixOriginSequence=[create_dataset(ZOffsetInSlideCoordinateSystem=z)],
        SharedFunctionalGroupsSequence=[
            create_dataset(PixelMeasuresSequence=[create_dataset(PixelSpacing=[mpp / 1000] * 2)])
        ],
        NumberOfFrames=len(frames),
        Rows=TILE_SIZE,
        Columns=TILE_SIZE,
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PhotometricInterpretation=photometric,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        PixelData=b"".join(frames) if codec == "raw" else encaps.encapsulate(frames, has_bot=codec == "jpeg"),
    )
    instance["PixelData"].VR = "OB"
    if part:
        instance.ConcatenationUID = f"1.2.{round(10 * mpp)}"
        instance.InConcatenationNumber = part
    if gaps is not None:
        positions = (
            create_dataset(
                RowPositionInTotalImagePixelMatrix=1 + TILE_SIZE * y,
                ColumnPositionInTotalImagePixelMatrix=1 + TILE_SIZE * x,
            )
            for (y, x), _ in tiles
        )
        instance.PerFrameFunctionalGroupsSequence = [
            create_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ]
    instance.file_meta = FileMetaDataset(create_dataset(TransferSyntaxUID=syntax))
    return instance


def write_zarr(path, planes, version="0.5", unit="micrometer"):
    """Write two levels at 0.5 µm, with axes t, c, z, y, x. All-zero chunks are omitted."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for index, level in enumerate((planes, [downsample_by_2(plane) for plane in planes])):
        data = np.stack(level).transpose(3, 0, 1, 2)[None]
        group.create_array(f"s{index}", data=data, chunks=(1, 1, 1, TILE_SIZE, TILE_SIZE))
        scale = [1, 1, 1, 0.5 * 2**index, 0.5 * 2**index]
        datasets.append({"path": f"s{index}", "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "zyx"]
    attributes = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update({"ome": attributes | {"version": version}} if version == "0.5" else attributes)
    return path
