"""FFmpeg's filters, on one frame."""

from collections.abc import Iterable

import av
import av.filter


def filtered(frame: av.VideoFrame, name: str, arguments: str | None = None) -> av.VideoFrame:
    """Return `frame` after a filter, with all its tags."""
    graph = graph_for(frame, [f"{name}={arguments}" if arguments else name])
    graph.push(frame)
    result = graph.pull()
    assert isinstance(result, av.VideoFrame)
    return result


def graph_for(frame: av.VideoFrame, filters: Iterable[str]) -> av.filter.Graph:
    """Return a graph for frames like this one, of filters that are each written as "name=arguments"."""
    graph = av.filter.Graph()
    if hasattr(graph, "threads"):  # from PyAV 17 on
        graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1",
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    chain = [graph.add(*each.split("=", 1)) for each in filters]
    graph.link_nodes(source, *chain, graph.add("buffersink")).configure()
    return graph
