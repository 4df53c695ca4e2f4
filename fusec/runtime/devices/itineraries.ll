; Makes the launches that a table lists, on the addresses and scalars of one call, which are its bases.

; The driver's CUlaunchConfig: the grid, the block, shared bytes, stream, attributes and their count.
%Launch = type { [3 x i32], [3 x i32], i32, ptr, ptr, i32 }

; The count of steps, the most words in one, and the function that launches. On a GPU, also the one that copies a
; verdict to the host, and the Launch that each kernel's own starts from.
%Table = type { i64, i64, ptr, ptr, ptr }
; A kernel, its blocks, threads and shared bytes, and the count of its words, which follow. A check has no kernel, and
; its messages in place of the bytes.
%Step = type { ptr, i64, i64, i64, i64 }
; A base's number or -1, and what is added to it.
%Word = type { i64, i64 }

declare ptr @PyEval_SaveThread() nounwind
declare void @PyEval_RestoreThread(ptr) nounwind

; For a caller that holds the GIL, and a table without checks.
define i32 @fusec_walk_without_gil(ptr %table, ptr %bases, ptr %stream) nounwind {
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @fusec_walk(ptr %table, ptr %bases, ptr %stream, ptr null)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i32 %status
}

; Gives 0, or else a GPU's status, 1 for a CPU's failure, or -1 for a check that has failed and set the message.
define i32 @fusec_walk(ptr %start, ptr %bases, ptr %stream, ptr %message_slot) nounwind {
entry:
  %table = load %Table, ptr %start
  %count = extractvalue %Table %table, 0
  %most_words = extractvalue %Table %table, 1
  %launch = extractvalue %Table %table, 2
  %copy = extractvalue %Table %table, 3
  %parameters = alloca i64, i64 %most_words, align 16
  %parameter_list = alloca ptr
  store ptr %parameters, ptr %parameter_list
  %verdict_copy = alloca i32
  %configuration = alloca %Launch
  %first_step = getelementptr %Table, ptr %start, i64 1
  %common_address = extractvalue %Table %table, 4
  %is_gpu = icmp ne ptr %common_address, null
  br label %next
next:
  %done = phi i64 [0, %entry], [%more_done, %advance]
  %place = phi ptr [%first_step, %entry], [%later, %advance]
  %is_end = icmp eq i64 %done, %count
  br i1 %is_end, label %end, label %prepare
prepare:
  %step = load %Step, ptr %place
  %kernel = extractvalue %Step %step, 0
  %blocks = extractvalue %Step %step, 1
  %threads = extractvalue %Step %step, 2
  %shared = extractvalue %Step %step, 3
  %word_count = extractvalue %Step %step, 4
  %words = getelementptr %Step, ptr %place, i64 1
  call void @fill(ptr %bases, ptr %words, i64 %word_count, ptr %parameters)
  %is_check = icmp eq ptr %kernel, null
  br i1 %is_check, label %check, label %choose
choose:
  br i1 %is_gpu, label %on_gpu, label %on_cpu
on_cpu:
  %succeeded = call i32 %launch(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads)
  %has_run = icmp ne i32 %succeeded, 0
  br i1 %has_run, label %advance, label %failed
on_gpu:
  %grid = trunc i64 %blocks to i32
  %block = trunc i64 %threads to i32
  %bytes = trunc i64 %shared to i32
  %common = load %Launch, ptr %common_address
  %with_grid = insertvalue %Launch %common, i32 %grid, 0, 0
  %with_block = insertvalue %Launch %with_grid, i32 %block, 1, 0
  %with_bytes = insertvalue %Launch %with_block, i32 %bytes, 2
  %own = insertvalue %Launch %with_bytes, ptr %stream, 3
  store %Launch %own, ptr %configuration
  %status = call i32 %launch(ptr %configuration, ptr %kernel, ptr %parameter_list, ptr null)
  %is_launched = icmp eq i32 %status, 0
  br i1 %is_launched, label %advance, label %refused
check:
  %verdict_address = load ptr, ptr %parameters
  br i1 %is_gpu, label %fetch, label %judge
fetch: ; a copy to memory that is not pinned has ended on return
  %copy_status = call i32 %copy(ptr %verdict_copy, ptr %verdict_address, i64 4, ptr %stream)
  %is_copied = icmp eq i32 %copy_status, 0
  br i1 %is_copied, label %judge, label %refused
judge:
  %on_host = phi ptr [%verdict_address, %check], [%verdict_copy, %fetch]
  %verdict = load i32, ptr %on_host
  %has_passed = icmp eq i32 %verdict, 0
  br i1 %has_passed, label %advance, label %out_of_range
advance:
  %more_done = add i64 %done, 1
  %later = getelementptr %Word, ptr %words, i64 %word_count
  br label %next
end:
  ret i32 0
out_of_range:
  %messages = inttoptr i64 %shared to ptr
  %number = sub i32 %verdict, 1
  %message_field = getelementptr ptr, ptr %messages, i32 %number
  %message = load ptr, ptr %message_field
  store ptr %message, ptr %message_slot
  ret i32 -1
refused:
  %refusal = phi i32 [%status, %on_gpu], [%copy_status, %fetch]
  ret i32 %refusal
failed:
  ret i32 1
}

define internal void @fill(ptr %bases, ptr %words, i64 %count, ptr %parameters) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%filled, %store]
  %is_end = icmp eq i64 %number, %count
  br i1 %is_end, label %end, label %read
read:
  %place = getelementptr %Word, ptr %words, i64 %number
  %word = load %Word, ptr %place
  %which = extractvalue %Word %word, 0
  %value = extractvalue %Word %word, 1
  %is_absolute = icmp slt i64 %which, 0
  br i1 %is_absolute, label %store, label %locate
locate:
  %base_field = getelementptr i64, ptr %bases, i64 %which
  %given = load i64, ptr %base_field, align 1
  br label %store
store:
  %base = phi i64 [0, %read], [%given, %locate]
  %sum = add i64 %base, %value
  %slot = getelementptr i64, ptr %parameters, i64 %number
  store i64 %sum, ptr %slot
  %filled = add i64 %number, 1
  br label %next
end:
  ret void
}
