; A CPU kernel that asks Linux for huge pages, as NumPy does and XLA does not. Faults on small ones can take longer
; than the call. Its parameters are the address and the bytes of a buffer.
declare i32 @madvise(i64, i64, i32) nounwind

define void @fusec_kernel(ptr %parameters, i64 %first, i64 %end, ptr %scratch, ptr %watch) nounwind {
  %bytes_field = getelementptr i64, ptr %parameters, i64 1
  %address = load i64, ptr %parameters
  %bytes = load i64, ptr %bytes_field
  ; The range must be whole pages, and no machine's are larger than 64 KiB.
  %past = add i64 %address, 65535
  %start = and i64 %past, -65536
  %limit = add i64 %address, %bytes
  %stop = and i64 %limit, -65536
  %length = sub i64 %stop, %start
  call i32 @madvise(i64 %start, i64 %length, i32 14) ; MADV_HUGEPAGE
  ret void
}
