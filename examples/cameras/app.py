"""Several cameras, one batched detector, a tracker for each camera, and a page that shows it all.

    python examples/cameras/app.py
    python examples/cameras/app.py door=rtsp://user:password@192.168.1.20/stream yard=yard.mp4 /dev/video0

With no cameras named, it plays three drawn street scenes.
"""

import argparse
import asyncio
import base64
import contextlib
import logging
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
import uvicorn
from detector import DEFAULT_MODEL, load_detector
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from street import sample_cameras
from tracker import Tracker, annotate, things_in

import streamflow as sf

HEIGHT, WIDTH = 288, 512
MAX_UPLOAD_BYTES = 64 * 2**20


def create_app(cameras, detector):
    def follow():
        tracker = Tracker()

        def step(clip):
            things = tracker.update(things_in(clip, 0, detector.classes))
            return clip.path, things, annotate(clip.extras["original"][0], things)

        return step

    def describe(clip):
        frames = []
        for row in clip.valid.nonzero()[0]:
            things = things_in(clip, row, detector.classes)
            jpeg = annotate(clip.frames[row], things, clip.extras["scale"], clip.extras["offset"])
            frames.append({"time_s": clip.times[row], "things": things, "jpeg": base64.b64encode(jpeg).decode()})
        return {"frames": frames}

    watching = (
        cameras
        | sf.decode()
        | sf.resize(HEIGHT, WIDTH, fit="pad", keep_original=True)
        | sf.batch(8, timeout_s=0.03)
        | sf.model(detector)
        | sf.stateful(follow, name="tracker")
    ).named("cameras")

    uploads = (
        sf.clips(frames=3, sampling="uniform")
        | sf.decode()
        | sf.resize(HEIGHT, WIDTH, fit="pad")
        | sf.batch(2)
        | sf.model(detector)
        | sf.unbatch()
        | sf.map(describe, name="describe")
    ).named("uploads")

    latest = {}  # by camera: its things, and its picture

    async def watch():
        while True:
            try:
                async with watching.open() as results:
                    async for camera, things, jpeg in results:
                        latest[camera] = things, jpeg
                return
            except Exception:
                logging.exception("The cameras' pipeline has failed, and starts again in 5 s")
                await asyncio.sleep(5)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with uploads.serve(max_pending=8) as infer, asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            yield {"infer": infer}
            watcher.cancel()

    app = FastAPI(title="streamflow cameras", lifespan=lifespan, docs_url=None, redoc_url=None)
    registry = CollectorRegistry()
    registry.register(sf.metrics_collector(watching, uploads))

    @app.get("/")
    async def page():
        return FileResponse(Path(__file__).with_name("page.html"))

    @app.get("/cameras")
    async def status():
        return [
            {"name": name, **asdict(status), "things": latest[name][0] if name in latest else None}
            for name, status in cameras.status().items()
        ]

    @app.get("/picture")
    async def picture(camera: str):
        if camera not in latest:
            raise HTTPException(404, "There is no picture of this camera yet.")
        return Response(latest[camera][1], media_type="image/jpeg", headers={"Cache-Control": "no-store"})

    @app.post("/upload")
    async def upload(request: Request):
        """The body is a video file."""
        video = bytearray()
        async for part in request.stream():
            video += part
            if len(video) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"A video may have at most {MAX_UPLOAD_BYTES // 2**20} MiB.")
        try:
            return await request.state.infer(bytes(video))
        except sf.VideoError as error:
            raise HTTPException(422, f"This video can't be read: {error.cause}") from None
        except sf.OverloadedError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None

    @app.get("/metrics")
    def metrics():
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def named(camera):
    match = re.fullmatch(r"([\w -]+)=(.+)", camera)
    return match.groups() if match else (camera, camera)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cameras", nargs="*", type=named, metavar="[NAME=]CAMERA", help="a URL, a file or a device")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a DETR on the Hugging Face Hub, or its folder")
    parser.add_argument("--host", default="127.0.0.1", help="the app has no login, so think before you open it up")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # the cameras need a core too
    with tempfile.TemporaryDirectory() as folder:
        try:
            cameras = sf.live(loop=True)
            for name, location in options.cameras or sample_cameras(folder).items():
                cameras.add(name, location)
            app = create_app(cameras, load_detector(options.model))
        except (sf.StreamflowError, OSError) as error:
            parser.exit(1, f"error: {error}\n")
        uvicorn.run(app, host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    main()
