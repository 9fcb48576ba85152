"""A writer of single DICOM instances in any transfer syntax."""

import numpy as np
from pydicom import encaps, uid
from pydicom.dataset import FileMetaDataset

from tests.scanners.multi_file import TILE_SIZE, create_dataset, split_into_tiles


def write_instance(
    path, pixels, syntax=uid.ExplicitVRLittleEndian, encode=np.ndarray.tobytes, mpp=0.5, encapsulate=None, **attributes
):
    """Write `pixels` as one TILED_FULL level. `encode` compresses a tile, and `attributes` override DICOM elements."""
    frames = [bytes(encode(tile)) for tile in split_into_tiles(pixels).values()]
    is_native = syntax in uid.UncompressedTransferSyntaxes
    dataset = create_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        SeriesInstanceUID="1.2.3",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixColumns=pixels.shape[1],
        SharedFunctionalGroupsSequence=[
            create_dataset(PixelMeasuresSequence=[create_dataset(PixelSpacing=[mpp / 1000] * 2)])
        ],
        NumberOfFrames=len(frames),
        Rows=TILE_SIZE,
        Columns=TILE_SIZE,
        SamplesPerPixel=pixels.shape[2],
        PlanarConfiguration=0,
        PhotometricInterpretation="RGB",
        BitsAllocated=8,
        BitsStored=8,
        PixelRepresentation=0,
    )
    dataset.update(attributes)
    data = b"".join(frames) if is_native else (encapsulate or encaps.encapsulate)(frames)
    if isinstance(data, tuple):
        data, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = data
    dataset.add_new("PixelData", "OB", data)
    dataset["PixelData"].is_undefined_length = not is_native
    dataset.file_meta = FileMetaDataset(create_dataset(TransferSyntaxUID=syntax))
    encoding = {} if uid.UID(syntax).is_transfer_syntax else {"implicit_vr": False, "little_endian": True}
    if encoding:
        # pydicom writes no transfer syntax that it does not know, so one of the same length is replaced.
        placeholder = "1.3." + "9" * (len(syntax) - 4)
        dataset.file_meta.TransferSyntaxUID = placeholder
    dataset.save_as(path, enforce_file_format=True, **encoding)
    if encoding:
        path.write_bytes(path.read_bytes().replace(placeholder.encode(), syntax.encode()))
    return path
