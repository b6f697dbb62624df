"""Several cameras, one batched detector, a tracker for each camera, and a page that shows it all.

    python examples/cameras/app.py
    python examples/cameras/app.py door=rtsp://user:password@192.168.1.20/stream yard=yard.mp4 /dev/video0

On the page, cameras can be added, recorded and removed. The app remembers that in recordings/cameras.json. With no
camera named or remembered, it plays three drawn street scenes.

It has no login, and listens on loopback unless --host says otherwise. Whoever reaches it can make it connect to any
stream. It refuses what a browser sends for another site's page, and any host name but localhost, a number, and those
of --host and --allow-host.

    GET /cameras                       each camera's status and tracked things
    POST /cameras                      adds {"name": …, "address": …}
    DELETE /cameras?camera=NAME        removes it
    PUT, DELETE /recording?camera=NAME starts and stops its recording
    GET /recordings?skip=0             20 recordings, the newest first. X-Total-Count says how many there are
    GET /recordings/CAMERA/FILE        one of them
    GET /picture?camera=NAME           the last annotated picture
    POST /upload                       what is in three frames of the video in the body, of 64 MiB at most
    GET /metrics                       Prometheus metrics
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
from typing import Annotated

import torch
import uvicorn
from detector import DEFAULT_MODEL, load_detector
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from guard import check_address, own_page_only
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from recorder import PAGE, Recorder, describe_files
from saved import Saved
from street import sample_cameras
from tracker import Tracker, annotate, things_in

import streamflow as sf

HEIGHT, WIDTH = 288, 512
MAX_UPLOAD_BYTES = 64 * 2**20
MAX_CAMERAS = 16
UPLOAD_TIMEOUT_S = 120


def create_app(cameras, detector, *, recordings="recordings", allow_files=False, host_names=()):
    def follow(camera):
        tracker = Tracker()

        def step(clip):
            things = tracker.update(things_in(clip, 0, detector.classes))
            return camera, things, annotate(clip.extras["original"][0], things)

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
        | sf.model(detector, on_error="skip")
        | sf.stateful(follow, on_error="skip", name="tracker")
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
    recorder, saved = Recorder(cameras, recordings), Saved(recordings)

    def restore():
        for name, address in saved.addresses.items():
            try:
                check_address(address, allow_files)
                cameras.add(name, address)
            except (sf.StreamflowError, HTTPException) as error:
                logging.warning("The camera %r in %s is left out: %s", name, saved.file, error)
        for name in saved.recorded & cameras.status().keys():
            recorder.start(name)

    def remember():
        try:
            saved.write()
        except OSError as error:
            raise HTTPException(500, f"That is done, but a restart will forget it: {error.strerror}.") from None

    async def watch():
        """The pipeline ends only if all cameras are files that have failed. One that is added later must still run."""
        reported = None
        while True:
            try:
                async with watching.open() as results:
                    async for camera, things, jpeg in results:
                        if camera in cameras.status():
                            latest[camera] = things, jpeg
            except Exception as error:
                if reported != (reported := str(error)):
                    logging.exception("The cameras' pipeline has failed, and starts again")
            await asyncio.sleep(2)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with uploads.serve(max_pending=8, timeout_s=UPLOAD_TIMEOUT_S) as infer, asyncio.TaskGroup() as tasks:
            restore()
            watcher = tasks.create_task(watch())
            yield {"infer": infer}
            watcher.cancel()
            await recorder.close()

    app = FastAPI(title="streamflow cameras", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.middleware("http")(own_page_only(host_names))
    registry = CollectorRegistry()
    registry.register(sf.metrics_collector(watching, uploads))

    @app.get("/")
    async def page():
        return FileResponse(Path(__file__).with_name("page.html"))

    @app.exception_handler(RequestValidationError)
    async def malformed(request, error):  # the usual answer would repeat the request, and a password in it
        problems = (f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        return JSONResponse({"detail": ". ".join(problems)}, 422)

    def known(camera):
        if camera not in cameras.status():
            raise HTTPException(404, "There is no such camera.")
        return camera

    @app.get("/cameras")
    async def status():
        return [
            asdict(status)
            | {"name": name, "things": latest[name][0] if name in latest else None}
            | {"error": status.error and status.error.replace("the option ca_file", "the app's --ca-file")}
            for name, status in cameras.status().items()
        ]

    @app.post("/cameras", status_code=201)
    async def add(address: Annotated[str, Body(max_length=2000)], name: Annotated[str, Body(max_length=100)] = ""):
        check_address(address := address.strip(), allow_files)
        if len(cameras.status()) >= MAX_CAMERAS:
            raise HTTPException(409, f"The app takes at most {MAX_CAMERAS} cameras.")
        before = cameras.status().keys()
        try:
            cameras.add(name.strip() or address, address)  # a URL as a name loses its login and query
        except sf.StreamflowError as error:
            raise HTTPException(422, str(error)) from None
        saved.addresses |= dict.fromkeys(cameras.status().keys() - before, address)
        remember()

    @app.delete("/cameras")
    async def remove(camera: str):
        cameras.remove(known(camera))
        latest.pop(camera, None)
        saved.addresses.pop(camera, None)
        saved.recorded.discard(camera)
        await recorder.stop(camera)
        remember()

    @app.put("/recording")
    async def start_recording(camera: str):
        if cameras.status()[known(camera)].state != "live":
            raise HTTPException(409, "The camera is down, so there is nothing to record.")
        try:
            recorder.start(camera)
        except sf.UsageError:
            raise HTTPException(500, "The app can't write into its folder of recordings.") from None
        saved.recorded.add(camera)
        remember()

    @app.delete("/recording")
    async def stop_recording(camera: str):
        saved.recorded.discard(known(camera))
        await recorder.stop(camera)
        remember()

    @app.get("/recordings")
    def list_recordings(skip: Annotated[int, Query(ge=0)] = 0):
        files = recorder.files()
        return JSONResponse(describe_files(files[skip : skip + PAGE]), headers={"X-Total-Count": str(len(files))})

    @app.get("/recordings/{camera}/{file}")
    def play_recording(camera: str, file: str):
        for path in recorder.files():  # the caller's text is compared, and never made a path
            if (path.parent.name, path.name) == (camera, file):
                return FileResponse(path)
        raise HTTPException(404, "There is no such recording.")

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
        except (sf.OverloadedError, TimeoutError):
            raise HTTPException(503, "The app is too busy. Try again in a moment.", {"Retry-After": "1"}) from None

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
    parser.add_argument("--recordings", default="recordings", metavar="FOLDER", help="where recordings go")
    parser.add_argument("--allow-files", action="store_true", help="let callers add this machine's files and devices")
    parser.add_argument("--allow-host", action="append", default=[], metavar="NAME", help="a name of this machine")
    parser.add_argument("--ca-file", metavar="FILE", help="the certificates of cameras that sign their own")
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # the cameras need a core too
    with tempfile.TemporaryDirectory() as folder:
        try:
            cameras = sf.live(loop=True, options=options.ca_file and {"ca_file": options.ca_file})
            has_own = options.cameras or Saved(options.recordings).addresses
            for name, location in options.cameras if has_own else sample_cameras(folder).items():
                cameras.add(name, location)
            allowed = {"allow_files": options.allow_files, "host_names": [options.host, *options.allow_host]}
            app = create_app(cameras, load_detector(options.model), recordings=options.recordings, **allowed)
        except (sf.StreamflowError, OSError) as error:
            parser.exit(1, f"error: {error}\n")
        uvicorn.run(app, host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    main()
