# src/thyroscope/napari.yaml is a copy, since napari reads the manifest from the package. A test keeps them equal.
name: napari-thyroscope
display_name: Thyroscope
visibility: public
categories: ["Annotation", "IO", "Measurement", "Visualization"]
contributions:
  commands:
    - id: napari-thyroscope.read_slide
      title: Open a slide or its annotations
      python_name: thyroscope.plugin.reader:get_reader
    - id: napari-thyroscope.write_annotations
      title: Save annotations for QuPath
      python_name: thyroscope.plugin.reader:write_annotations
    - id: napari-thyroscope.panel
      title: Thyroscope panel
      python_name: thyroscope.plugin.panel:Panel
    - id: napari-thyroscope.demo
      title: Open the demo
      python_name: thyroscope.plugin.sample:open_demo
  readers:
    - command: napari-thyroscope.read_slide
      accepts_directories: true
      filename_patterns:
        ["*.vsi", "*.svs", "*.ndpi", "*.scn", "*.mrxs", "*.bif", "*.dcm", "*.zarr", "*.tif", "*.tiff", "*.btf",
         "*.tf2", "*.tf8", "*.qptiff", "*.avs", "*.jpg", "*.jpeg", "*.png", "*.jp2", "*.j2k",
         "*.czi", "*.isyntax", "*.kfb", "*.vms", "*.vmu",
         "*.geojson", "*.json", "*.gz", "*.zip", "*.xml", "*.annotations"]
  writers:
    - command: napari-thyroscope.write_annotations
      display_name: QuPath GeoJSON
      layer_types: ["shapes*", "points*"]
      filename_extensions: [".geojson"]
  widgets:
    - command: napari-thyroscope.panel
      display_name: Panel
  sample_data:
    - command: napari-thyroscope.demo
      key: demo
      display_name: Drawn thyroid smear
