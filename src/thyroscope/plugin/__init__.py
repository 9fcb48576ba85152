"""The napari plugin: the only package that imports napari or Qt.

Each subpackage imports only those listed before it:

- `layers`: napari layers for slides, overlays and annotations, and their coordinate transform.
- `state`: the open slide, project and model, as objects with signals and without Qt.
- `widgets`: reusable Qt widgets, and the `PanelContext` that every view and page receives.
- `views`: full-height views and dialogs that a page opens, such as the worklist.
- `pages`: the panel's pages (Slides, Annotate, Tile, Train, Predict, Read, Review) and their parts.
- `toolbar`, and `window_layout`, which places the widgets on the canvas and in other docks.

`panel`, `reader` and `sample` are the entry points in `napari.yaml`, and `launch` is that of `thyroscope view`.

To add a widget:

- A control on an existing page: create it in that page's `__init__`, and pass it to `Page.set_widgets`.
- A reusable widget: add a module to `widgets`.
- A view: subclass `DetailView` in `views`, and register it with `Navigator.add_view`, as `curation.py` does.
- A page: add a `PageName` with an icon in `widgets/navigation.py`, subclass `Page` in `pages`, and list it
  in `Panel._build_layout`.

Widgets hold no algorithms. Write slow work as a job in `thyroscope.workflows`, and run it with `JobBar.start`.
"""
