  // Element by element, for output that the copy engine cannot take.
  DEVICE void store(const Sums& sums, Tile corner) const {
#pragma unroll
    for (int quad = 0; quad < WARP_QUADS; ++quad)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Place at = place(quad, i);
        const int token = corner.token + at.token, channel = corner.channel + at.channel;
        if (token < corner.end && real_channel(channel) == channel)
          store_output(p, token, channel, value(sum_at(sums, quad, i), at));
      }
  }
