; A handler of XLA's foreign function interface, which makes the launches that its table lists. It never takes the GIL.
;
; These types mirror the beginnings of those in xla/ffi/api/c_api.h. Each starts with its size and its extensions.
%Buffers = type { i64, ptr, i64, ptr, ptr }                  ; count, kinds, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; functions, context, stage, operands, results
%Buffer = type { i64, ptr, i32, ptr }                        ; dtype, address
%Version = type { i64, ptr, i32, i32 }
%Functions = type { i64, ptr, %Version, ptr, ptr, ptr, ptr, ptr, ptr } ; 4 makes an error, and 8 gives the stream
%ErrorRequest = type { i64, ptr, ptr, i32 }                  ; message, code
%StreamRequest = type { i64, ptr, ptr, ptr }                 ; context, stream
%Extension = type { i64, i32, ptr, ptr }                     ; size, kind, next, metadata
%Metadata = type { i64, %Version, i32 }                      ; size, version, traits

; The driver's CUlaunchConfig: the grid, the block, shared bytes, stream, attributes and their count.
%Launch = type { [3 x i32], [3 x i32], i32, ptr, ptr, i32 }

; The count of steps, the most words in one, and the function that launches. On a GPU, also the one that copies to the
; host, and the Launch that each kernel's own starts from.
%Table = type { i64, i64, ptr, ptr, ptr }
; A kernel, its blocks, threads and shared bytes, and the count of its words, which follow. A check has no kernel, and
; its messages in place of the bytes.
%Step = type { ptr, i64, i64, i64, i64 }
; A buffer's number or -1, and what is added to its address.
%Word = type { i64, i64 }

@fusec_table = global ptr null
@refusal = private constant [31 x i8] c"fusec could not start a kernel\00"

define ptr @fusec_handle(ptr %frame) nounwind {
entry:
  %extension_field = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension_field
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %run, label %examine
examine:
  %kind_field = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %kind = load i32, ptr %kind_field
  %asks_for_metadata = icmp eq i32 %kind, 1
  br i1 %asks_for_metadata, label %answer, label %run
answer:
  %metadata_field = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata_field
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store %Version { i64 24, ptr null, i32 0, i32 1 }, ptr %version
  store i32 0, ptr %traits
  ret ptr null
run:
  %error = call ptr @run(ptr %frame)
  ret ptr %error
}

; Gives null or an error.
define internal ptr @run(ptr %frame) nounwind {
entry:
  %start = load ptr, ptr @fusec_table
  %table = load %Table, ptr %start
  %count = extractvalue %Table %table, 0
  %most_words = extractvalue %Table %table, 1
  %launch = extractvalue %Table %table, 2
  %copy = extractvalue %Table %table, 3
  %parameters = alloca i64, i64 %most_words, align 16
  %parameter_list = alloca ptr
  store ptr %parameters, ptr %parameter_list
  %stream_request = alloca %StreamRequest
  store %StreamRequest { i64 32, ptr null, ptr null, ptr null }, ptr %stream_request
  %verdict_copy = alloca i32
  %configuration = alloca %Launch
  %first_step = getelementptr %Table, ptr %start, i64 1
  %is_gpu = icmp ne ptr %copy, null
  br i1 %is_gpu, label %ask, label %begin
ask:
  %stream_error = call ptr @ask_for_stream(ptr %frame, ptr %stream_request)
  %has_stream = icmp eq ptr %stream_error, null
  br i1 %has_stream, label %begin, label %no_stream
no_stream:
  ret ptr %stream_error
begin:
  %stream_field = getelementptr %StreamRequest, ptr %stream_request, i64 0, i32 3
  %stream = load ptr, ptr %stream_field
  br label %next
next:
  %done = phi i64 [0, %begin], [%more_done, %advance]
  %place = phi ptr [%first_step, %begin], [%later, %advance]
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
  call void @fill(ptr %frame, ptr %words, i64 %word_count, ptr %parameters)
  %is_check = icmp eq ptr %kernel, null
  br i1 %is_check, label %check, label %choose
choose:
  br i1 %is_gpu, label %on_gpu, label %on_cpu
on_cpu:
  %succeeded = call i32 %launch(ptr %kernel, ptr %parameters, i64 %blocks, i64 %threads)
  %has_run = icmp ne i32 %succeeded, 0
  br i1 %has_run, label %advance, label %refused
on_gpu:
  %grid = trunc i64 %blocks to i32
  %block = trunc i64 %threads to i32
  %bytes = trunc i64 %shared to i32
  %common_address = extractvalue %Table %table, 4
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
  ret ptr null
out_of_range:
  %messages = inttoptr i64 %shared to ptr
  %number = sub i32 %verdict, 1
  %message_field = getelementptr ptr, ptr %messages, i32 %number
  %message = load ptr, ptr %message_field
  %range_error = call ptr @error(ptr %frame, ptr %message, i32 11)
  ret ptr %range_error
refused:
  %internal_error = call ptr @error(ptr %frame, ptr @refusal, i32 13)
  ret ptr %internal_error
}

define internal void @fill(ptr %frame, ptr %words, i64 %count, ptr %parameters) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%filled, %store]
  %is_end = icmp eq i64 %number, %count
  br i1 %is_end, label %end, label %read
read:
  %place = getelementptr %Word, ptr %words, i64 %number
  %word = load %Word, ptr %place
  %buffer = extractvalue %Word %word, 0
  %value = extractvalue %Word %word, 1
  %is_absolute = icmp slt i64 %buffer, 0
  br i1 %is_absolute, label %store, label %locate
locate:
  %address = call i64 @address(ptr %frame, i64 %buffer)
  br label %store
store:
  %base = phi i64 [0, %read], [%address, %locate]
  %sum = add i64 %base, %value
  %slot = getelementptr i64, ptr %parameters, i64 %number
  store i64 %sum, ptr %slot
  %filled = add i64 %number, 1
  br label %next
end:
  ret void
}

; The results are numbered after the operands. The last is the workspace, which starts on a cache line.
define internal i64 @address(ptr %frame, i64 %number) nounwind {
  %whole = load %Frame, ptr %frame
  %operand_count = extractvalue %Frame %whole, 5, 2
  %operands = extractvalue %Frame %whole, 5, 4
  %result_count = extractvalue %Frame %whole, 6, 2
  %results = extractvalue %Frame %whole, 6, 4
  %is_operand = icmp slt i64 %number, %operand_count
  %among_results = sub i64 %number, %operand_count
  %list = select i1 %is_operand, ptr %operands, ptr %results
  %place = select i1 %is_operand, i64 %number, i64 %among_results
  %buffer_field = getelementptr ptr, ptr %list, i64 %place
  %buffer = load ptr, ptr %buffer_field
  %address_field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %address = load i64, ptr %address_field
  %negated = sub i64 0, %address
  %gap = urem i64 %negated, $CACHE_LINE
  %last = sub i64 %result_count, 1
  %is_workspace = icmp eq i64 %among_results, %last
  %skipped = select i1 %is_workspace, i64 %gap, i64 0
  %start = add i64 %address, %skipped
  ret i64 %start
}

define internal ptr @ask_for_stream(ptr %frame, ptr %request) nounwind {
  %whole = load %Frame, ptr %frame
  %functions = extractvalue %Frame %whole, 2
  %context = extractvalue %Frame %whole, 3
  %context_field = getelementptr %StreamRequest, ptr %request, i64 0, i32 2
  store ptr %context, ptr %context_field
  %function_field = getelementptr %Functions, ptr %functions, i64 0, i32 8
  %get_stream = load ptr, ptr %function_field
  %error = call ptr %get_stream(ptr %request)
  ret ptr %error
}

define internal ptr @error(ptr %frame, ptr %message, i32 %code) nounwind {
  %request = alloca %ErrorRequest
  %with_message = insertvalue %ErrorRequest { i64 28, ptr null, ptr null, i32 0 }, ptr %message, 2
  %with_code = insertvalue %ErrorRequest %with_message, i32 %code, 3
  store %ErrorRequest %with_code, ptr %request
  %functions_field = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %functions = load ptr, ptr %functions_field
  %function_field = getelementptr %Functions, ptr %functions, i64 0, i32 4
  %create = load ptr, ptr %function_field
  %error = call ptr %create(ptr %request)
  ret ptr %error
}
