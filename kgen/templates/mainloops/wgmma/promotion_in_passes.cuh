  DEVICE void promote(Accumulators& acc, Partials& partials, const float (&scales)[ROW_TILES][2], int pass) {
    pin_all(partials);
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
      for (int i = 0; i < PASS_COLUMNS / 2; ++i) {
        float& total = acc[tile][pass * PASS_COLUMNS / 2 + i];
        total = fmaf(float(partials[tile][i]), scales[tile][i / 2 % 2], total);
        ptx::pin(total);
      }
  }

  // A run is decoded once, and meets the tokens in several passes. While one pass is in the tensor cores, the
  // one before it is promoted from a second set of registers. A run's last pass waits for the next run's first.
  DEVICE void run(Accumulators& acc, const Walk& walk, Tile corner) {
    static_assert(PASSES % 2 == 0 && BATCH_FIELDS == RUN_FIELDS);
    constexpr int STAGE_FIELDS = 2 * STAGE_ATOMS;
    const Weights w = weights_of(walk.p, corner.expert);
    Operands a;
    Partials partials[2] = {};
    float scales[ROW_TILES][2] = {};
#pragma unroll 1
    for (int step = walk.first_step; step < walk.end_step; ++step) {
      Words words;
      Group groups[ROW_TILES][2] = {};
      ptx::wait(s.weight_ring().full[weights.stage], weights.phase);
#pragma unroll
      for (int field = 0; field < STEP_BLOCKS * FIELDS; field += RUN_FIELDS) {
        if (field % FIELDS == 0) load_block(words, field / FIELDS);
        decode_batch(a, words, groups, field);
        pin_all(a);
        if (field % STAGE_FIELDS == 0) tokens.await();
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          multiply_batch(partials[pass % 2], a, field, pass);
          ptx::wgmma_wait<1>();  // in the first pass too, or ptxas would wait for everything
          promote(acc, partials[1 - pass % 2], scales, (pass + PASSES - 1) % PASSES);
          if (pass > 0) continue;
#pragma unroll
          for (int i = 0; i < 2 * ROW_TILES; ++i)
            scales[i / 2][i % 2] = group_scale(w, groups[i / 2][i % 2], group_at(step * STEP_BLOCKS, field * FIELD_K));
          if (field + RUN_FIELDS == STEP_BLOCKS * FIELDS) ptx::arrive(s.weight_ring().empty[weights.stage]);
          if (field % STAGE_FIELDS == 0) tokens.release_last();
        }
        if ((field + RUN_FIELDS) % STAGE_FIELDS == 0) tokens.next();
        ptx::wgmma_wait<0>();  // the operands' registers are free
      }
      weights.advance();
    }
    ptx::wgmma_wait<0>();
    promote(acc, partials[1], scales, PASSES - 1);
    tokens.release_last();
  }
