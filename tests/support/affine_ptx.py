"""A small kernel for the tests of the driver and of its stand-in."""

# values[i] = values[i] * factor + term, by way of the 8 bytes of shared memory at `offset + 8 * thread`.
PTX = """
.version 7.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 scratch[];
.visible .entry affine(.param .u64 values, .param .u64 factor, .param .u64 term, .param .u64 offset)
{
    .reg .b32 %r<4>;
    .reg .b64 %rd<12>;
    ld.param.u64 %rd0, [values];
    ld.param.u64 %rd1, [factor];
    ld.param.u64 %rd2, [term];
    ld.param.u64 %rd3, [offset];
    mov.u32 %r0, %tid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %ctaid.x;
    mad.lo.s32 %r3, %r2, %r1, %r0;
    mul.wide.u32 %rd4, %r3, 8;
    add.s64 %rd4, %rd0, %rd4;
    mul.wide.u32 %rd5, %r0, 8;
    mov.u64 %rd6, scratch;
    add.s64 %rd6, %rd6, %rd3;
    add.s64 %rd6, %rd6, %rd5;
    ld.global.u64 %rd7, [%rd4];
    st.shared.u64 [%rd6], %rd7;
    ld.shared.u64 %rd8, [%rd6];
    mad.lo.s64 %rd9, %rd8, %rd1, %rd2;
    st.global.u64 [%rd4], %rd9;
    ret;
}
"""
