"""A whole camera service, as docs/online-inference.md shows it. Run `serve_cameras` with a detector of your own."""

import asyncio
import time

import cv2

import streamflow as sf


class Tracker:
    def __init__(self, camera, cameras):
        self.camera, self.cameras, self.trail = camera, cameras, []

    def __call__(self, clip):
        picture, (left, top, right, bottom) = clip.frames[0].copy(), clip.extras["result"].int().tolist()
        if right > left and not self.trail:  # something has come into view
            self.cameras.save(self.camera, f"events/{clip.video_id}-{time.time():.3f}.mp4", before_s=2, after_s=1)
        self.trail = [*self.trail[-20:], ((left + right) // 2, (top + bottom) // 2)] if right > left else []
        for point in self.trail:
            cv2.circle(picture, point, 3, (0, 255, 0), cv2.FILLED)
        return clip.replace(frames=picture[None])


async def run(pipeline):
    async with pipeline.open() as clips:
        async for _ in clips:
            pass


async def serve_cameras(urls, detector, server):
    cameras = sf.live(urls, fps=10, max_backoff_s=1)
    annotated = (
        cameras
        | sf.decode()
        | sf.resize(180, 320, fit="pad")
        | sf.batch(8, timeout_s=0.02)
        | sf.model(detector, on_error="skip")  # gives one box for each clip, [B, 4]
        | sf.stateful(lambda camera: Tracker(camera, cameras), on_error="skip")
        | sf.write(server + "/annotated/{camera}")
        | sf.write("annotated/{camera}/{time}.mp4", segment_s=600)
    )
    every_frame = cameras.branch(when_full="drop_oldest", buffer=100)
    recorded = every_frame | sf.decode() | sf.write("recorded/{camera}/{time}.mp4", segment_s=600)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(run(annotated))
        tasks.create_task(run(recorded))
