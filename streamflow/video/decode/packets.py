from streamflow.video.index.packets import PacketSource

__all__ = ["PacketSource"]
