"""LLVM turns a loop that clears memory into a call of the C library. With these linked in, the call stays inside."""

# `bzero` is what it calls on macOS.
MEMSET_IR = """
define ptr @memset(ptr %target, i32 %value, i64 %size) nounwind {
entry:
  %byte = trunc i32 %value to i8
  %first = insertelement <64 x i8> poison, i8 %byte, i32 0
  %line = shufflevector <64 x i8> %first, <64 x i8> poison, <64 x i32> zeroinitializer
  %lines_end = and i64 %size, -64
  br label %lines
lines:
  %line_offset = phi i64 [0, %entry], [%next_line, %store_line]
  %has_line = icmp ult i64 %line_offset, %lines_end
  br i1 %has_line, label %store_line, label %bytes
store_line:
  %line_address = getelementptr i8, ptr %target, i64 %line_offset
  store <64 x i8> %line, ptr %line_address, align 1
  %next_line = add i64 %line_offset, 64
  br label %lines
bytes:
  %byte_offset = phi i64 [%lines_end, %lines], [%next_byte, %store_byte]
  %has_byte = icmp ult i64 %byte_offset, %size
  br i1 %has_byte, label %store_byte, label %done
store_byte:
  %byte_address = getelementptr i8, ptr %target, i64 %byte_offset
  store i8 %byte, ptr %byte_address
  %next_byte = add i64 %byte_offset, 1
  br label %bytes
done:
  ret ptr %target
}

define void @bzero(ptr %target, i64 %size) nounwind {
  call ptr @memset(ptr %target, i32 0, i64 %size)
  ret void
}
"""
